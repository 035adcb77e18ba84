from dataclasses import replace

import pytest

from stepwatch.analysis.hangs.calls import CallRecord, CommCall, GroupProgress, as_members, ranks_of
from stepwatch.analysis.hangs.report import build_report, log_text
from stepwatch.analysis.hangs.snapshot import Snapshot
from stepwatch.analysis.hangs.verdict import judge
from stepwatch.common.formatting import printable
from stepwatch.formats.stall_report import Collective, Frame, RankState
from stepwatch.runtime.stalls.unheard import of_silent_rank, without_store

LINE = Frame("/job/dataset.py", 57, "__getitem__")
FRAMEWORK = tuple(Frame("/env/site-packages/torch/module.py", line, "run") for line in range(20))


def waiting(operation="all_reduce", group="0", members=None, usual=None, pauses=(), **details):
    """`usual` is the call that it has made in each earlier step."""
    number = None if operation in ("send", "recv") else 1682
    call = CommCall(operation, "nccl", group, number, **{"step": 841} | details)
    earlier = [
        CommCall(usual, "nccl", group, 1682 - back, step=841 - back)
        for back in (4, 3, 2, 1)
        if usual
    ]
    return {
        "activity": "waiting",
        "collective": call.as_collective(),
        "evidence": (call, members, [*earlier, call], pauses),
    }


STUCK = {"activity": "stuck", "phase": "data", "line": LINE}


def report_on(*ranks):
    snapshots = []
    for rank, fields in enumerate(map(dict, ranks)):
        evidence, extra = fields.pop("evidence", None), fields.pop("snapshot", {})
        state = replace(RankState(rank, "moving", "node1", 1, "forward", 841), **fields)
        stack = (*FRAMEWORK, state.line) if state.line else FRAMEWORK
        snapshot = Snapshot(state, {"training": stack}, **extra)
        if evidence:
            call, members, history, pauses = evidence
            progress = GroupProgress(as_members(members or range(len(ranks))), 1682, 1681)
            record = CallRecord((call,), {call.channel: progress})
            snapshot = replace(snapshot, calls=record, history=history.copy, pauses=pauses)
        snapshots.append(Snapshot.unpack(snapshot.packed()))
    return build_report("run", judge(snapshots), snapshots)


def test_the_rank_that_does_not_wait_is_blamed():
    report = report_on(waiting(), STUCK, *[waiting()] * 6)
    assert report.message == (
        "STALL culprit: rank 1, in data at step 841: dataset.py:57 in __getitem__ (host node1); "
        "ranks 0, 2-7 wait in all_reduce #1682"
    )
    assert [stack.ranks for stack in report.stacks] == [(1,), (0, 2, 3, 4, 5, 6, 7)]


def test_the_log_shows_the_users_frames_and_folds_the_frameworks():
    text = log_text(report_on(waiting(), STUCK))
    assert 'File "/job/dataset.py", line 57, in __getitem__' in text
    assert "... 20 frames of torch" in text
    assert len(text.splitlines()) == 4


@pytest.mark.parametrize(
    ("ranks", "cause", "culprits"),
    [
        ([STUCK, waiting(), STUCK], "hang", (0, 2)),
        ([waiting(), {"activity": "silent"}], "frozen", (1,)),
        ([waiting(), {"activity": "left"}], "left", (1,)),
        ([waiting(step=842), waiting("barrier", pause="epoch end")], "left", (1,)),
        ([waiting("barrier", pause="checkpoint"), waiting(step=842)], "mismatch", (0,)),
        ([waiting(), waiting("broadcast"), waiting()], "mismatch", (1,)),
        ([waiting(sizes=((size,),)) for size in (4, 8, 8)], "mismatch", (0,)),
        ([waiting("all_to_all", sizes=((size,),)) for size in (4, 8, 8)], "collective", ()),
        (
            [waiting(each, usual="all_reduce") for each in ("all_reduce", "gather")],
            "mismatch",
            (1,),
        ),
        ([waiting(), waiting("broadcast")], "mismatch", ()),
        ([waiting("recv", peer=1), waiting("recv", peer=2), STUCK], "hang", (2,)),
        ([waiting("send", peer=1), waiting("recv", peer=0), waiting("recv", peer=1)], "link", ()),
        ([waiting("recv", peer=1), waiting("recv", peer=0)], "mismatch", ()),
        ([waiting(), STUCK | {"snapshot": {"device": "failed"}}], "device", (1,)),
        ([waiting(), waiting() | {"snapshot": {"device": "behind"}}], "device", (1,)),
        ([waiting() | {"snapshot": {"device": "behind"}}] * 2, "unknown", ()),
        ([waiting(), {"activity": "busy"}], "late", (1,)),
        ([waiting()] * 3, "collective", ()),
        ([waiting(), *[waiting(group="1", members=(1, 2))] * 2], "collective", ()),
        ([waiting(), {"activity": "unreachable"}], "unknown", ()),
        ([waiting(), {"activity": "unwatched"}], "unknown", ()),
    ],
)
def test_causes(ranks, cause, culprits):
    report = report_on(*ranks)
    assert (report.cause, report.culprits) == (cause, culprits)


def test_where_all_wait_in_one_collective_no_one_is_blamed():
    message = report_on(*[waiting(is_started=True)] * 4).message
    assert message == "STALL culprit: none; all 4 ranks wait in all_reduce #1682"
    assert "TORCH_NCCL_ENABLE_TIMING=1 would show" in report_on(*[waiting()] * 4).message


def test_of_ranks_that_may_be_waiting_unseen_only_those_that_cannot_be_are_blamed():
    unseen = STUCK | {"snapshot": {"is_certain": False}}
    assert report_on(unseen, STUCK, unseen).culprits == (1,)
    assert report_on(unseen, unseen, unseen).cause == "unknown"
    assert report_on(waiting(), unseen).culprits == (1,)


@pytest.mark.parametrize("ranks", [(), (3,), (0, 1, 2, 8, 16, 24, 5), (7, 5, 3, 4), range(10_000)])
def test_members_keep_their_order_in_few_bytes(ranks):
    assert ranks_of(as_members(ranks)) == tuple(ranks)
    assert len(as_members(ranks)) <= 3


def test_a_store_host_that_froze_before_it_was_heard_is_still_blamed():
    own = Snapshot(RankState(2, "waiting", train_step=9, collective=Collective("all_reduce")))
    snapshots = without_store(own, 3, of_silent_rank(RankState(0, "silent"), None))
    report = build_report("run", judge(snapshots), snapshots)
    assert report.message.startswith("STALL culprit: rank 0, does not answer (it hosts the store")
    assert "None" not in report.message


def test_a_line_stays_short_and_plain_whatever_the_ranks_say():
    ranks = [STUCK | {"train_step": step, "host": "a\x1b[2J\nb"} for step in range(1024)]
    first_line = printable(report_on(*ranks).message)
    assert first_line.endswith("and ranks 3-1023")
    assert first_line.isprintable()
