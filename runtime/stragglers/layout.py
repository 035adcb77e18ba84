"""Which ranks are equals, from what each tells of its place in the job."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from ...common.grouping import group_by


class PipelineRole(msgspec.Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    parameters: int | None = None
    """A checksum of the shapes of the model's parameters."""
    stage: int | None = None
    """Its place in a group that is known to be a pipeline."""
    fed_by: int | None = None
    """The rank of the stage before it, as its calls show."""


class PeerCall(NamedTuple):
    kind: Literal["send", "recv", "wait"]
    peer: int | None = None


class Equals(NamedTuple):
    stages: tuple[int, ...]
    ranks: list[int]


def feeder_in(calls: Sequence[PeerCall]) -> int | None:
    """Of one step's calls. A stage waits for its input before it sends, and returns gradients.

    In a ring, as in context parallelism, a rank sends before it waits.
    """
    for call in calls:
        if call.kind == "send":
            return None
        if call.kind == "wait":
            feeder = calls[0].peer
            return feeder if calls[0].kind == "recv" and PeerCall("send", feeder) in calls else None
    return None


def find_equals(roles: Mapping[int, PipelineRole]) -> list[Equals]:
    """The ranks of one pipeline stage are equals, and without a pipeline all ranks are.

    A stage on a single rank is the equal of others that hold the same parameters. A last stage
    with a costly loss has an output layer, and so is not.
    """
    stage_of = _stages(roles)
    by_stage = group_by(sorted(roles), stage_of.__getitem__)

    def kind(stage: int) -> tuple[str, int]:
        first, *replicas = by_stage[stage]
        parameters = roles[first].parameters
        if replicas or parameters is None:
            return "stage", stage
        return "parameters", parameters

    return [
        Equals(tuple(stages), sorted(rank for stage in stages for rank in by_stage[stage]))
        for stages in group_by(sorted(by_stage), kind).values()
    ]


def _stages(roles: Mapping[int, PipelineRole]) -> dict[int, int]:
    if all(role.stage is not None for role in roles.values()):
        return {rank: role.stage or 0 for rank, role in roles.items()}
    fed = {role.fed_by: rank for rank, role in roles.items() if role.fed_by is not None}
    pipelines = [[rank] for rank, role in roles.items() if role.fed_by is None]
    for ranks in pipelines:
        while ranks[-1] in fed:
            ranks.append(fed[ranks[-1]])
    stages = {rank: stage for ranks in pipelines for stage, rank in enumerate(ranks)}
    # Other exchanges, such as rank 0's with each of the others, do not divide the job evenly.
    is_even = len(stages) == len(roles) and len(set(map(len, pipelines))) == 1
    return stages if is_even else dict.fromkeys(roles, 0)
