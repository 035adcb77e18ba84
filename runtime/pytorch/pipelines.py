"""Learns a rank's place in a pipeline, from its process groups or else from one step's calls."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from threading import get_ident
from typing import Any, Literal

import torch
import torch.distributed as dist

from ..steps.recorder import Step
from ..stragglers.layout import PeerCall, PipelineRole, feeder_in
from .groups import describe_groups
from .stand_ins import around_calls

# What a DeviceMesh and Megatron call the group of a pipeline's stages.
_PIPELINE_GROUPS = ("mesh_pp", "mesh_pipe", "mesh_pipeline", "pipeline_model_parallel_group")
_MOST_CALLS = 100_000


class PipelineWatch:
    """Make it on the training thread. It listens until `role` is asked, or `undo` closes."""

    def __init__(self, model: Any, clock: Callable[[], float], undo: ExitStack) -> None:
        self._models = list(model) if isinstance(model, list | tuple) else [model]
        self._clock, self._thread = clock, get_ident()
        self._times: list[float] = []
        self._calls: list[PeerCall] = []
        self._hooks = undo.enter_context(ExitStack())
        if dist.is_available() and dist.is_initialized():
            for owner, name, note in (
                (dist.ProcessGroup, "send", partial(self._exchanges, "send")),
                (dist.ProcessGroup, "recv", partial(self._exchanges, "recv")),
                (dist.Work, "wait", self._waits),
            ):
                around_calls(self._hooks, owner, name, note, lambda: None)

    def role(self, after: float, step: Step) -> PipelineRole:
        """From any thread, once. `step` has ended, and the one before it ended at `after`."""
        self._hooks.close()
        timed = zip(self._times, self._calls, strict=False)
        calls = [call for time, call in timed if after < time <= step.ended]
        models, self._models, self._times, self._calls = self._models, [], [], []
        named = (
            group.rank
            for group in describe_groups()
            if (group.description or "").lower() in _PIPELINE_GROUPS and len(group.ranks) > 1
        )
        stage = next(named, None)
        is_a_stage = stage is not None or bool(calls)
        return PipelineRole(
            _checksum_of_shapes(models) if is_a_stage else None, stage, feeder_in(calls)
        )

    def _exchanges(self, kind: Literal["send", "recv"], *args: Any, **kwargs: Any) -> None:
        with suppress(ValueError):  # A call by keywords, or on a group that torch does not list.
            group, _, peer = args[:3]
            self._note(PeerCall(kind, dist.get_global_rank(group, peer)))

    def _waits(self, *args: Any, **kwargs: Any) -> None:
        if self._calls and self._calls[-1].kind == "recv":
            self._note(PeerCall("wait"))

    def _note(self, call: PeerCall) -> None:
        if get_ident() == self._thread and len(self._calls) < _MOST_CALLS:
            self._times.append(self._clock())
            self._calls.append(call)


def _checksum_of_shapes(models: list[Any]) -> int | None:
    shapes = []
    with suppress(RuntimeError):  # A wrapper may be exchanging its parameters just now.
        shapes = [
            tuple(parameter.shape)
            for model in models
            if isinstance(model, torch.nn.Module)
            for parameter in model.parameters()
        ]
    return zlib.crc32(repr(shapes).encode()) if shapes else None
