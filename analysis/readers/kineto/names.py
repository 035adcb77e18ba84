"""What an event is, going by its category and name."""

import re
from enum import IntEnum
from functools import lru_cache

from .skim import Choice

AFTER_LAST_STEP = "stepwatch: after the last step"
LEFT_OUT = "stepwatch: left out"
STEP_NAME = re.compile(r"ProfilerStep#(\d{1,18})\Z", re.ASCII)


class Role(IntEnum):
    IGNORED = 0
    KERNEL = 1
    MEMORY = 2
    LAUNCH = 3
    UNFAMILIAR_KERNEL = 4  # It counts as compute, unless it acts as a collective across ranks.
    FOREIGN = 5  # Shows a device whose work we cannot read.
    OPERATOR = 6  # Computes, where the host does the computing.
    BLOCKED = 7  # Waits for a collective.
    ANNOTATION = 8
    DATA = 9
    BACKWARD = 10
    FORWARD = 11
    OPTIMIZER = 12
    STEP = 13
    # The events from here on describe communication, and their arguments are read.
    COLLECTIVE_KERNEL = 14
    CALL = 15  # c10d::allreduce_
    PARAMETERS = 16  # record_param_comms
    NCCL = 17  # nccl:all_reduce, on the calling thread
    GLOO = 18  # gloo:all_reduce, on a worker thread


# Where phases nest, the earlier one here wins: Lightning runs a whole step in Optimizer.step.
PHASES = {
    Role.DATA: "data",
    Role.BACKWARD: "backward",
    Role.FORWARD: "forward",
    Role.OPTIMIZER: "optimizer",
}

_MEMORY = {"gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_RUNTIME = {"cuda_runtime", "cuda_driver", "runtime", "hip_runtime", "xpu_runtime"}
_OPERATORS = {"cpu_op", "operator"}
# Any other category is taken for a device's, so that no such trace passes for a CPU job's.
_OF_THE_HOST = {
    "", "python_function", "python", "cpu_instant_event", "trace", "overhead", "fwdbwd", "ac2g",
    "external_correlation", "gpu_user_annotation", "cuda_sync", "cuda_event", "stepwatch",
}  # fmt: skip
_HOST_STALL = re.compile(r"(cuda|hip)((Device|Stream|Event)Synchro|Malloc|Free|HostAlloc)")
# Operators that are needed even if a GPU computes. The oldest traces list annotations among them.
_LANDMARKS = (
    "c10d::", "symm_mem::", "record_param_comms", "nccl:", "gloo:", "autograd::engine",
    "ProfilerStep#", "Optimizer.", "enumerate(DataLoader", "DistributedDataP", "FullySharded",
    "##", "[pl]",
)  # fmt: skip
_COMPILED = ("Torch-Compiled Region", "CompiledFunction")
_NO_COMPUTE = ("torch::", "torch.distributed", "_c10d_functional", "c10d_functional", "FSDP::")

# An annotation has the role of the first pattern that is found in its name.
_ANNOTATIONS = {
    Role.NCCL: re.compile(r"^nccl:"),
    Role.GLOO: re.compile(r"^gloo:"),
    Role.PARAMETERS: re.compile(r"^record_param_comms\Z"),
    Role.CALL: re.compile(r"^(c10d|symm_mem)::"),
    Role.STEP: re.compile(rf"^({STEP_NAME.pattern}|{AFTER_LAST_STEP}|{LEFT_OUT})\Z", re.ASCII),
    Role.DATA: re.compile(r"(?i)data[ _]?load|next_batch|get_batch|^\W*data\W*$"),
    Role.BACKWARD: re.compile(r"(?i)backward|^autograd::engine"),
    Role.FORWARD: re.compile(r"(?i)forward|training_step"),
    Role.OPTIMIZER: re.compile(r"(?i)optimizer"),
}

_KERNEL_BACKENDS = re.compile(
    r"(?P<nccl>(?<![A-Za-z])(?:nccl|rccl|msccl))"
    r"|(?P<expert_parallel>(?:deep_ep|hybrid_ep|dpsk::ep)::(?!layout::|.*get_dispatch_layout)"
    r"|\b(?:dispatch|combine)Kernel|\bEp(?:Dispatch|Combine))"
    r"|(?P<symm_mem>multimem_|(?:one|two)_shot_all_reduce|symmetric_memory::|nvshmem"
    r"|\ballToAllV|\bexchangeSplitAndOffset)"
    r"|(?P<custom>cross_device_reduce|(?:one|two)ShotAllReduce|allreduce_fusion|userbuffers_"
    r"|quickreduce::|all_reduce_(?:one|two)_shot)"
)
# The kernels of libraries that only compute. Their times need not be kept one by one.
_COMPUTES = re.compile(
    r"(?i)gemm|at::|^triton_|cutlass|cudnn|cublas|nvjet|xmma|cijk_|miopen|flash|fmha|cub::|thrust::"
)
# The first word that fits counts, since reduce_scatter is neither a reduce nor a scatter.
_OPERATIONS = {
    "barrier": "barrier",
    "notify": "notify",  # The handshake before an expert-parallel dispatch or combine.
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "crossdevicereduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "dispatch": "dispatch",
    "combine": "combine",
    "sendrecv": "unknown",  # NCCL runs nearly anything in its SendRecv kernel.
    "send": "send",
    "recv": "recv",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}


def role_of(category: str, name: str) -> Role:
    category = category.lower()
    if category == "kernel":
        if kernel_backend(name):
            return Role.COLLECTIVE_KERNEL
        return Role.KERNEL if _COMPUTES.search(_function(name)) else Role.UNFAMILIAR_KERNEL
    if category in _MEMORY:
        return Role.MEMORY
    if category in _RUNTIME:
        if _HOST_STALL.match(name):
            return Role.ANNOTATION
        return Role.LAUNCH if "Launch" in name else Role.IGNORED
    if category == "user_annotation" or (category in _OPERATORS and name.startswith(_LANDMARKS)):
        role = next((role for role, it in _ANNOTATIONS.items() if it.search(name)), Role.ANNOTATION)
        return Role.IGNORED if role is Role.CALL and operation_in(name) == "unknown" else role
    if category not in _OPERATORS:
        return Role.IGNORED if category in _OF_THE_HOST else Role.FOREIGN
    if name.endswith("::wait_tensor"):
        return Role.BLOCKED
    computes = name.startswith(_COMPILED) or ("::" in name and not name.startswith(_NO_COMPUTE))
    return Role.OPERATOR if computes else Role.IGNORED


def skim_choice(category: str, name_start: str, *, everything: bool) -> Choice:
    """Judge an event by the start of its name. `everything` keeps all that has a role."""
    category = category.lower()
    if category == "kernel":
        return Choice.COLLECTIVE_KERNEL if kernel_backend(name_start) else Choice.KERNEL
    if category in _OPERATORS:
        return Choice.KEEP if everything or name_start.startswith(_LANDMARKS) else Choice.DROP
    role = role_of(category, name_start)
    if role is Role.LAUNCH and not everything:
        return Choice.LAUNCH
    return Choice.DROP if role is Role.IGNORED else Choice.KEEP


def kernel_backend(name: str) -> str | None:
    """The communication library that a kernel belongs to, or None if the kernel computes."""
    function = _function(name)
    # Inductor names a kernel after all that it fuses, including the collective that follows.
    match = None if function.startswith("triton_") else _KERNEL_BACKENDS.search(function)
    return match.lastgroup if match else None


@lru_cache(maxsize=1024)
def operation_in(name: str) -> str:
    """The collective operation that a name speaks of, in the spelling of torch.distributed."""
    letters = _function(name).rpartition(":")[2].lower().replace("_", "")
    return next((known for word, known in _OPERATIONS.items() if word in letters), "unknown")


def _function(name: str) -> str:
    """A kernel's name without its template and function parameters."""
    return name.replace("(anonymous namespace)", "").partition("<")[0].partition("(")[0]
