"""What a window must know of CUDA. Nothing here creates a context."""

import torch
import torch.distributed as dist

from .flight_recorder import NCCL, pending_collectives


def is_in_use() -> bool:
    return bool(torch.cuda.is_initialized())


def is_capturing() -> bool:
    """Starting or stopping the profiler would spoil the CUDA graph."""
    return is_in_use() and bool(torch.cuda.is_current_stream_capturing())


def has_caught_up() -> bool:
    """Whether the device has done the steps' work, so that the trace can have all their kernels."""
    if not (dist.is_available() and dist.is_initialized()):
        torch.cuda.synchronize()
        return True
    # A wait for the whole device would last as long as a collective: with a dead peer, until
    # its timeout. The flight recorder may be off, so the stream is asked too.
    pending = any(group.recorder == NCCL for group in pending_collectives() or ())
    return not pending and bool(torch.cuda.current_stream().query())
