from dataclasses import replace

import pytest

from stepwatch.common.formatting import printable
from stepwatch.formats.stall_report import Collective, Frame, RankState
from stepwatch.runtime.stalls.evidence import build_report, log_text
from stepwatch.runtime.stalls.snapshot import Snapshot, of_silent_rank, without_store
from stepwatch.runtime.stalls.verdict import judge

LINE = Frame("/job/dataset.py", 57, "__getitem__")
FRAMEWORK = tuple(Frame("/env/site-packages/torch/module.py", line, "run") for line in range(20))


def waiting(operation="all_reduce", number=1682, phase="backward", group="0", **details):
    return {
        "activity": "waiting",
        "phase": phase,
        "collective": Collective(operation, number, group, **details),
    }


STUCK = {"activity": "stuck", "phase": "data", "line": LINE}


def report_on(*ranks, certain=True):
    snapshots = []
    for rank, fields in enumerate(ranks):
        state = replace(RankState(rank, "moving", "node1", 1, "forward", 841), **fields)
        stack = (*FRAMEWORK, state.line) if state.line else FRAMEWORK
        snapshots.append(Snapshot(state, stacks={"training": stack}, wait_is_certain=certain))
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
        ([waiting(), waiting("barrier", phase="epoch end")], "left", (1,)),
        ([waiting("barrier", phase="checkpoint"), waiting()], "mismatch", (0,)),
        ([waiting(), waiting("broadcast"), waiting()], "mismatch", (1,)),
        (
            [waiting(sizes=((size,),)) for size in (4, 8, 8)],
            "mismatch",
            (0,),
        ),
        ([waiting(seen_before=True), waiting("broadcast", seen_before=False)], "mismatch", (1,)),
        ([waiting(), waiting("broadcast")], "mismatch", (0, 1)),
        ([waiting(), {"activity": "busy"}], "late", (1,)),
        ([waiting()] * 3, "collective", ()),
        ([waiting(), *[waiting(group="1", group_size=2)] * 2], "collective", ()),
        ([waiting(), {"activity": "unreachable"}], "unknown", ()),
        ([waiting(), {"activity": "unwatched"}], "unknown", ()),
    ],
)
def test_causes(ranks, cause, culprits):
    report = report_on(*ranks)
    assert (report.cause, report.culprits) == (cause, culprits)


def test_where_all_wait_in_one_collective_no_one_is_blamed():
    message = report_on(*[waiting()] * 4).message
    assert message == "STALL culprit: none; all 4 ranks wait in all_reduce #1682"


def test_without_a_flight_recorder_the_rank_with_the_fewest_collectives_is_blamed():
    def after(number):
        return {"activity": "stuck", "collective": Collective("collective", number, finished=True)}

    assert report_on(after(9), after(8), after(9), certain=False).culprits == (1,)


def test_a_store_host_that_froze_before_it_was_heard_is_still_blamed():
    own = Snapshot(replace(RankState(2, "waiting", train_step=9), **waiting()))
    snapshots = without_store(own, 3, of_silent_rank(RankState(0, "silent"), None))
    report = build_report("run", judge(snapshots), snapshots)
    assert report.message.startswith("STALL culprit: rank 0, does not answer (it hosts the store")
    assert "None" not in report.message


def test_a_line_stays_short_and_plain_whatever_the_ranks_say():
    ranks = [STUCK | {"train_step": step, "host": "a\x1b[2J\nb"} for step in range(1024)]
    first_line = printable(report_on(*ranks).message)
    assert first_line.endswith("and ranks 3-1023")
    assert first_line.isprintable()
