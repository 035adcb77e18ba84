"""What to try, for each kind of finding."""

from .straggler_activity import EARLIER, KERNELS, UNTRACED

LOADER = "raise the loader's num_workers or prefetch_factor, and look for slow storage or samples"
_UNEQUAL_WORK = (
    "check whether it gets more work (longer sequences, more layers) and balance batches or stages"
)
_SLOW_MACHINE = "run `stepwatch probe` there to rule out a throttled or shared device"
FOR_STRAGGLER = {
    "data": [LOADER],
    "forward": [_UNEQUAL_WORK, _SLOW_MACHINE],
    "backward": [_UNEQUAL_WORK, _SLOW_MACHINE],
    "optimizer": ["check whether it holds more parameters or optimizer state", _SLOW_MACHINE],
    KERNELS: [_UNEQUAL_WORK, _SLOW_MACHINE],
    EARLIER: ["record several steps in a row, to see whether it starts each of them late"],
    UNTRACED: [
        "look for work that only this rank does: logging, checkpoints, I/O, garbage collection",
        'record Python stacks (level="full", or with_stack=True) to see the line',
    ],
}
FOR_SLOW_HOST = [
    "look at its host: cores that it shares with loader workers or other processes, its CPU "
    "affinity and NUMA node, and logging that only this rank does",
    'record Python stacks (level="full", or with_stack=True) and compare it with another rank',
]
FOR_ANY_STRAGGLER = ["compare this rank with another on the timeline", _SLOW_MACHINE]
FOR_SLOW_LINK = [
    "run `stepwatch probe` on these hosts to confirm it without the job",
    "check their cables, NICs and the path that the backend chose (NCCL_DEBUG=INFO)",
]
FOR_UNEVEN = [
    "even out the work per step: batch samples of similar length, and balance pipeline stages",
    "look for pauses that strike ranks in turn: garbage collection, logging, too few CPU cores",
]
FOR_OPERATION = {
    "all_reduce": "send less or less often: accumulate gradients under no_sync, use a bf16 "
    "communication hook, or tune bucket_cap_mb",
    "all_gather": "prefetch parameters, keep them after forward, or shard within a node only",
    "reduce_scatter": "reduce in bf16, accumulate gradients, or shard within a node only",
    "all_to_all": "keep the exchange within a node, or send it in lower precision",
    "broadcast": "if these are DDP's buffers and need no syncing, set broadcast_buffers=False",
    "barrier": "take barriers out of the step",
    "send_recv": "use more micro-batches, and put neighbouring stages on one node",
}
FOR_COMMUNICATION = [
    "give each step more compute to hide it behind, such as a larger batch",
    "pass the result of `stepwatch probe` with --probe to see whether the network is at its limit",
]
FOR_IDLE = [
    "look for host work between kernels: .item(), printing, copies from pageable memory",
    "launch fewer and larger kernels: a larger batch, torch.compile or CUDA graphs",
]
FOR_MISSING_RANKS = "analyse the traces of all ranks together: a missing rank may be the late one"
