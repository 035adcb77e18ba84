"""How many different batches a job's ranks take at a time. Ranks that split a model share one."""

import math
import sys
from typing import Any

_MOST_MODULES = 1_000
_SPLIT_MODELS = ("torch.distributed.pipelining", "megatron.core")


def count_replicas(model: Any, world_size: int) -> int | None:
    """`model` is a module, several or None. The answer is None where the model does not tell."""
    if world_size == 1:
        return 1
    models = model if isinstance(model, list | tuple) else [model]
    modules = [module for each in models if hasattr(each, "modules") for module in each.modules()]
    found = next(filter(None, map(_of_wrapper, modules[:_MOST_MODULES])), None)
    if found is not None:
        return found
    parameters = (each for module in modules for each in module.parameters(recurse=False))
    mesh = next(filter(None, (getattr(each, "device_mesh", None) for each in parameters)), None)
    if mesh is not None:  # Tensor parallelism, with no wrapper for data parallelism around it.
        return 1 if mesh.size() == world_size else None
    return None if any(name in sys.modules for name in _SPLIT_MODELS) else world_size


def expects_uneven_inputs(model: Any) -> bool:
    """Inside DDP's `join`, a rank that has run out of data still serves the others' collectives."""
    models = model if isinstance(model, list | tuple) else [model]
    return any(getattr(getattr(each, "_join_config", None), "enable", False) for each in models)


def _of_wrapper(module: Any) -> int | None:
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if "FSDPModule" in kinds:
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return _of_mesh(groups[0].mesh_info.mesh) if groups[0] else None
    if "FullyShardedDataParallel" in kinds:
        across = getattr(module, "_inter_node_pg", None)
        return int(module.process_group.size() * (across.size() if across else 1))
    if "DistributedDataParallel" in kinds and hasattr(module, "process_group"):
        return int(module.process_group.size())
    return int(module.dp_world_size) if "DeepSpeedEngine" in kinds else None


def _of_mesh(mesh: Any) -> int | None:
    """Context parallelism is folded into FSDP's mesh, though its ranks share their samples."""
    names = mesh.mesh_dim_names or ()
    root = mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else mesh
    sizes = dict(zip(root.mesh_dim_names or (), root.shape, strict=False))
    sharing = sizes.get("cp", 1) if any("cp" in name.split("_") for name in names) else 1
    return int(math.prod(mesh.shape) // sharing)
