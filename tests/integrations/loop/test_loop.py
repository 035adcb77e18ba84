import itertools
import random
import sys

import pytest
import torch

from stepwatch.integrations.loop import DistProfiler, ScheduledProfiler, TimeMonitor, track
from tests.integrations.adapters import (
    events,
    on_fake_clock,
    only_file,
    run_example,
    wait_for_our_threads_to_end,
    windows,
)
from tests.support.clock import FakeClock
from tests.support.ranks import run_ranks
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("no_faults")


@pytest.mark.parametrize("seed", range(12))
def test_the_total_is_the_batches_that_ran(seed):
    chance = random.Random(seed)
    length, epochs, val_length = chance.randint(2, 7), chance.randint(3, 5), chance.randint(0, 3)
    limit = chance.choice([None, chance.randint(length + 2, length * epochs)])
    sized, inside = chance.random() < 0.6, chance.random() < 0.5
    make = range if sized else lambda count: iter(range(count))
    monitor, seen, trained, validated = TimeMonitor(), [], 0, 0
    with track(monitor, epochs=epochs, steps=limit) as run:
        for _ in range(epochs):
            for _ in run.train(make(length)):
                seen.append(monitor.progress)
                if inside and val_length and trained and trained % 2 == 0:
                    validated += len(list(run.evaluate(make(val_length))))
                trained += 1
                if trained == limit:
                    break
            if trained == limit:
                break
            if val_length and not inside:
                validated += len(list(run.evaluate(make(val_length))))
    last = monitor.progress
    assert (last.train_step, last.step, last.percent) == (trained, trained + validated, 100)
    assert [each.train_step for each in seen] == list(range(trained))
    assert {each.train_steps for each in seen[0 if sized else length :]} == {trained}
    # The loop may or may not validate once more after its last step.
    assert seen[-1].steps - last.step in (0, val_length)
    assert (seen[0].percent is None) == (not sized and limit is None)


class Slow(torch.nn.Linear):
    def forward(self, batch):
        self.clock.advance(2)
        hidden = super().forward(batch)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.clock.advance(3))
        return hidden * 2


def test_phases_leave_out_validation_and_checkpoints_inside_a_step(log):
    monitor, model = TimeMonitor(), Slow(2, 2)
    clock = model.clock = on_fake_clock(monitor)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def batches(count):
        for _ in range(count):
            clock.advance(1)
            yield torch.ones(2)

    with track(monitor, model=model, steps=4) as run:
        for batch in run.train(batches(4)):
            model(batch).sum().backward()
            optimizer.step(lambda: clock.advance(4))
            for val_batch in run.evaluate(batches(2)):
                model(val_batch)
            with run.checkpoint():
                clock.advance(200)
            clock.advance(5)
        figures = run.figures()
    expected = {"data": 1, "forward": 2, "backward": 3, "optimizer": 4, "other": 5}
    assert monitor.progress.phase_seconds == expected
    assert figures["stepwatch/step_seconds"] == 15
    assert [event["seconds"] for event in events("checkpoint")] == [200] * 4
    assert [event["seconds"] for event in events("validation")] == [6] * 4
    assert not model._forward_hooks
    assert not log.having("STALL")


@pytest.mark.parametrize(
    ("error", "state"), [(ValueError, "failed"), (KeyboardInterrupt, "interrupted")]
)
def test_an_exception_ends_the_run_and_its_step_does_not_count(error, state):
    monitor = TimeMonitor()
    profiler = ScheduledProfiler(skip_first=0, warmup=0, active=9)
    with pytest.raises(error), track(monitor, profiler, epochs=1) as run:
        for batch in run.train(range(10)):
            if batch == 4:
                raise error
    assert (monitor.progress.state, monitor.progress.percent) == (state, 40)
    assert not torch.autograd._profiler_enabled()
    assert only_file("*.pt.trace.json.gz")
    wait_for_our_threads_to_end()


@pytest.mark.parametrize(("status", "state"), [(0, "finished"), (3, "failed")])
def test_sys_exit(status, state):
    monitor = TimeMonitor()
    with pytest.raises(SystemExit), track(monitor):
        sys.exit(status)
    assert monitor.progress.state == state


def test_a_loader_that_is_cut_short_each_epoch_corrects_the_total():
    monitor, totals = TimeMonitor(), []
    with track(monitor, epochs=3) as run:
        loader = run.train(range(100))
        for _ in range(3):
            totals += [monitor.total_steps for _ in itertools.islice(loader, 2)]
    assert totals == [300, 300, 6, 6, 6, 6]
    assert monitor.current_step == 6


def test_a_resumed_run_starts_at_its_share_and_keeps_its_step_numbers():
    monitor, profiler = TimeMonitor(), DistProfiler(skip_first=1, warmup=1, active=2)
    with track(monitor, profiler, epochs=4, start_epoch=2) as run:
        percents = [monitor.get_progress() for _ in range(2) for _ in run.train(range(5))]
    assert percents == pytest.approx(range(50, 100, 5))
    assert windows()[0]["steps"] == [12, 13]


def test_validation_counts_from_the_start_when_its_length_is_given():
    monitor = TimeMonitor(num_epoch=2, num_val_steps=3)
    with track(monitor) as run:
        list(run.evaluate([]))
        assert {monitor.total_steps for _ in run.train(range(5))} == {16}


def test_a_run_that_only_predicts():
    monitor = TimeMonitor()
    with track(monitor, stage="predict") as run:
        assert [monitor.get_progress() for _ in run.evaluate(range(4))] == [0, 25, 50, 75]
        with pytest.raises(ValueError, match="use evaluate"):
            run.train(range(4))
    assert (monitor.progress.stage, monitor.get_progress()) == ("predict", 100)


def test_a_hanging_loader_is_a_stall_in_data(log):
    def batches():
        yield from range(8)
        wait_until(lambda: log.having("in data at step 9"))
        yield 8

    with track(TimeMonitor(stall_seconds=0.2)) as run:
        assert list(run.train(batches())) == list(range(9))


def test_a_resume_in_mid_epoch():
    class Resuming(list):
        start = 8

        def __iter__(self):
            start, self.start = self.start, 0
            return iter(self[start:])

    monitor, loader = TimeMonitor(), Resuming(range(10))
    with track(monitor, epochs=3, start_step=8) as run:
        seen = [monitor.progress for _ in range(3) for _ in run.train(loader)]
    assert [(each.step, each.steps) for each in seen] == [(step, 30) for step in range(8, 30)]


def test_without_a_model_the_productive_share_is_unknown(log):
    with track() as run:
        assert list(run.train(range(3))) == [0, 1, 2]
    assert events("end")[0]["productive_share"] is None
    assert "productive" not in log.having("fit finished")[0]
    assert log.having("no productive share: no forward pass was seen")


def test_the_wrapper_has_its_loaders_length_and_attributes():
    loader = torch.utils.data.DataLoader(range(6), batch_size=2)
    with track(ScheduledProfiler()) as run:
        wrapped = run.train(loader)
        assert (len(wrapped), wrapped.sampler, run.figures()) == (3, loader.sampler, {})


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: track([1, 2]), r"not \[1, 2\]"),
        (lambda: track(TimeMonitor(), TimeMonitor()), "at most one"),
        (lambda: track(model="net"), "not 'net'"),
        (lambda: track(model=[torch.nn.ReLU(), 3]), "not 3"),
        (lambda: track(accumulate=0), "accumulate.*not 0"),
        (lambda: track().data([]), "must be entered"),
        (lambda: track(epochs=-1), "epochs.*not -1"),
        (lambda: track(stage="train"), "'fit'.*not 'train'"),
        (lambda: track().train([]), "must be entered"),
    ],
)
def test_wrong_use(call, complaint):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=complaint):
        call()


def test_example():
    run_example("loop.py")
    assert windows()[0]["steps"] == [7, 8, 9]
    assert set(events("end")[0]["phase_seconds"]) >= {"backward", "optimizer", "validation"}


def test_fabric_example():
    run_example("fabric_loop.py")
    assert set(events("end", "logs")[0]["phase_seconds"]) >= {"backward", "optimizer", "checkpoint"}
    assert "stepwatch/forward_seconds" in only_file("metrics.csv").read_text()


def test_two_fabric_ranks_name_the_slow_loader(tmp_path):
    first, _ = run_ranks(["-m", "tests.integrations.loop.fabric_job"], cwd=tmp_path)
    assert first.having("STRAGGLER: rank 1, data"), first.output
    assert windows()[0]["straggler"]["rank"] == 1
    assert not first.having("training goes on")


def test_the_time_after_the_last_step_is_in_the_summary(log):
    monitor, clock = TimeMonitor(), FakeClock()
    monitor._clock = clock

    def batches():
        yield from range(3)
        clock.advance(7)

    with track(monitor) as run:
        for _ in run.train(batches()):
            clock.advance(1)
    assert log.having("fit finished after 10 s: ending 70%, other 30%")
