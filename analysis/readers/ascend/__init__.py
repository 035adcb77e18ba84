"""Reads what the profilers of torch_npu and MindSpore write on Ascend NPUs."""
