import gc

import numpy as np
import pytest

from stepwatch.analysis.diagnosis.thresholds import PauseRules
from stepwatch.runtime.stragglers import pauses
from stepwatch.runtime.stragglers.diagnosis import PaceDiagnosis
from stepwatch.runtime.stragglers.garbage import CollectionTimer
from stepwatch.runtime.stragglers.step_log import RankFacts, StepLog
from stepwatch.runtime.stragglers.step_table import COLLECTING, DATA, OTHER, STARVED
from tests.runtime.stragglers.replay import COMPUTE, job
from tests.support.clock import FakeClock


def lines(made):
    return [found.message for _, found in made.synchronised().findings(20)]


def test_collections_on_one_rank_after_another():
    made = job(3, 200, noise=0)
    for rank in range(3):
        made.tables[rank, 8 * rank + 4 :: 24, [OTHER, COLLECTING]] += 0.25
    [line] = lines(made)
    assert line.startswith(
        "PAUSES: garbage collection, 250 ms on one rank or another every 8 steps; "
        "costs 24% of the time. Call gc.freeze()"
    )
    shares = {loss.cause: loss.share for loss in made.losses()}
    assert shares == pytest.approx({"garbage collection": 0.24, "waiting for data": 0.04}, abs=0.01)


def test_a_collection_that_the_device_hides_costs_nothing():
    made = job(2, 200)
    made.tables[:, ::4, COLLECTING] += 0.08
    assert lines(made) == []


@pytest.mark.parametrize(
    ("ranks", "column", "line"),
    [
        (slice(None), DATA, "PAUSES: waits for the loader, 600 ms on all ranks every 20 steps"),
        (1, OTHER, "PAUSES: work outside of the model, 600 ms on rank 1 every 20 steps"),
    ],
)
def test_spikes_are_named_by_their_phase(ranks, column, line):
    made = job(2, 240, noise=0)
    made.tables[ranks, 10::20, column] += 0.6
    assert [each.partition(";")[0] for each in lines(made)] == [line]


def test_a_wait_for_an_epochs_first_batch_is_the_loaders_restart():
    made = job(1, 100, noise=0, spans={at: {pauses.LOADER_RESTART: 0.1} for at in (20, 40, 60, 80)})
    made.tables[:, 20::20, DATA] += 0.9
    [line] = lines(made)
    assert line.startswith(
        "PAUSES: the loader's restart in each epoch, 1.0 s every 20 steps; costs 33% of the time. "
        "Set persistent_workers=True"
    )


def test_a_wait_for_another_rank_in_an_epochs_first_fetch_is_no_restart():
    made = job(2, 100, spans={at: {pauses.LOADER_RESTART: 0.001} for at in (20, 40, 60, 80)})
    made.tables[1, 20::20, DATA] += 0.9
    assert lines(made) == []


@pytest.mark.parametrize(
    ("seconds", "every", "expected"),
    [(0.6, 40, ["PAUSES: section upload, 600 ms every 40 steps"]), (0.4, 40, []), (0.2, 1, [])],
)
def test_a_section_must_cost_a_tenth_and_not_be_part_of_every_step(seconds, every, expected):
    made = job(1, 200, spans={at: {"section upload": seconds} for at in range(every, 200, every)})
    assert [each.partition(";")[0] for each in lines(made)] == expected


def test_long_steps_hangs_bursts_and_a_busy_machine_are_no_pauses():
    made = job(2, 1000)
    made.tables[:, ::5, COMPUTE] *= 5
    made.tables[0, [101, 401, 701], DATA] += [0.3, 600, 0.3]
    made.tables[:, 201:221, DATA] += 0.5
    made.tables[1, 501:601:7, [DATA, STARVED]] += 0.5
    assert lines(made) == []
    assert sum(loss.seconds for loss in made.losses() if loss.kind == "pauses") < 5


def test_the_timer_counts_the_jobs_own_callbacks_and_leaves_none_behind():
    clock, before = FakeClock(), list(gc.callbacks)
    timer = CollectionTimer(clock)
    gc.callbacks.append(theirs := lambda phase, info: clock.advance(info["generation"] * 0.1))
    try:
        with timer:
            began = clock()
            gc.collect(1)
    finally:
        gc.callbacks.remove(theirs)
    assert timer.take(began) == 0
    assert np.round([timer.take(clock()), timer.take(clock())], 6).tolist() == [0.2, 0]
    assert gc.callbacks == before


@pytest.mark.parametrize(("seconds", "is_said"), [(0.5, False), (2.0, True)])
def test_a_pauses_cost_is_right_where_ranks_are_rarely_asked(seconds, is_said):
    table, log, diagnosis = (
        job(1, 100).synchronised().tables[0],
        StepLog(PauseRules()),
        PaceDiagnosis(1),
    )
    ones, never = np.ones(100, int), np.zeros(100, bool)
    for _ in range(40):
        log.extend(table, ones, {50: {pauses.CHECKPOINTS: seconds}}, never, never, True)
    digest = log.digest(0, 4000, 128)
    found = diagnosis.add(log.interval(0, 4000, 128), [(0, RankFacts("host"), digest)])
    costs = [each.figures["cost_share"] for each in found]
    assert costs == pytest.approx([2 / 12] * is_said, abs=0.01)
