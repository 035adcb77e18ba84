"""Loops as people write them: fetches in the step, accumulation, compiled and several models."""

import threading

import pytest
import torch

import stepwatch
from stepwatch.integrations.loop import TimeMonitor, track
from tests.integrations.adapters import events, on_fake_clock, run_example
from tests.support.clock import FakeClock
from tests.support.needs import need_pinned_torch
from tests.support.ranks import ROOT, run_ranks
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("no_faults", "without_reports")
clock = FakeClock()
STEPS, ACCUMULATE = 6, 4


@torch.library.custom_op("styles::take", mutates_args=())
def take(rows: torch.Tensor, seconds: float) -> torch.Tensor:
    clock.advance(seconds)
    return rows.clone()


take.register_fake(lambda rows, seconds: torch.empty_like(rows))
take.register_autograd(lambda context, gradient: (take(gradient, 3.0), None))


class Model(torch.nn.Linear):
    """2 s forward and 3 s backward, also when compiled."""

    def __init__(self):
        super().__init__(2, 2)

    def forward(self, rows):
        return take(super().forward(rows), 2.0)


def get_batch():
    clock.advance(1)
    return torch.ones(2)


def batches():
    while True:
        yield get_batch()


@pytest.fixture
def monitor():
    monitor = TimeMonitor(step_history=3)
    monitor._clock = clock
    return monitor


def steps_counted_by_range(run, train):
    source = batches()
    for _ in run.train(range(STEPS)):
        for _ in range(ACCUMULATE):
            train(next(run.data(source)))
        yield


def steps_counted_by_anything(run, train):
    source = run.data(batches())
    for _ in run.train(list(range(STEPS))):
        for _, batch in zip(range(ACCUMULATE), source, strict=False):
            train(batch)
        yield


def next_batch_fetched_before_backward(run, train):
    fetch = run.data(get_batch)
    batch = fetch()
    for _ in run.train(range(STEPS)):
        for _ in range(ACCUMULATE):
            train(batch, before_backward=fetch)
        yield


def next_on_the_loader(run, train):
    source = iter(run.train(batches()))
    for _ in range(STEPS):
        for _ in range(ACCUMULATE):
            train(next(source))
        yield


def wrapped_anew_for_each_batch(run, train):
    source = batches()
    for _ in range(STEPS):
        for _ in range(ACCUMULATE):
            train(next(run.train(source)))
        yield


def all_batches_first(run, train):
    source = run.train(batches())
    for _ in range(STEPS):
        for batch in [next(source) for _ in range(ACCUMULATE)]:
            train(batch)
        yield


def a_turn_for_each_batch(run, train):
    source = batches()
    for turn in run.train(range(STEPS * ACCUMULATE)):
        train(next(run.data(source)))
        if turn % ACCUMULATE == ACCUMULATE - 1:
            yield


@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.parametrize(
    "loop",
    [
        steps_counted_by_range,
        steps_counted_by_anything,
        next_batch_fetched_before_backward,
        next_on_the_loader,
        wrapped_anew_for_each_batch,
        all_batches_first,
        a_turn_for_each_batch,
    ],
)
def test_a_step_is_an_optimizer_step_and_each_fetch_is_data(monitor, loop, is_hidden):
    model, seen = Model(), []
    optimizer = torch.optim.SGD(model.parameters())

    def train(batch, before_backward=lambda: None):
        loss = (model.forward if is_hidden else model)(batch).sum()
        before_backward()
        loss.backward()

    with track(monitor, model=model, steps=STEPS, accumulate=ACCUMULATE) as run:
        for _ in loop(run, train):
            optimizer.step(lambda: clock.advance(4))
            clock.advance(5)
            seen.append(monitor.progress)
    assert [(each.train_step, each.train_steps) for each in seen] == [(n, 6) for n in range(6)]
    assert monitor.progress.train_step == STEPS
    expected = {"data": 4, "forward": 8, "backward": 12, "optimizer": 4, "other": 5}
    assert monitor.progress.phase_seconds == expected
    assert events("end")[0]["productive_share"] == pytest.approx(24 / 33, abs=0.01)


def test_an_epochs_last_batches_make_a_step_however_few(monitor):
    with track(monitor, epochs=2, accumulate=4) as run:
        seen = [monitor.progress for _ in range(2) for _ in run.train(range(6))]
    assert [each.train_step for each in seen] == [0, 0, 0, 0, 1, 1, 2, 2, 2, 2, 3, 3]
    assert {each.train_steps for each in seen} == {monitor.progress.train_step} == {4}


def test_a_fetch_is_data_only_in_the_step_itself(monitor):
    with track(monitor) as run:
        fetch = run.data(get_batch)
        for _ in run.train(range(3)):
            for _ in run.evaluate(range(2)):
                fetch()
            with stepwatch.section("sample"):
                fetch()
                clock.advance(1)
            thread = threading.Thread(target=fetch)
            thread.start()
            thread.join()
            fetch()
    totals = {"validation": 6, "sample": 6, "other": 3, "data": 3}
    assert events("end")[0]["phase_seconds"] == totals


def test_data_behaves_as_what_it_wraps():
    with track() as run:
        for _ in run.train(range(1)):
            loader = run.data([1, 2])
            assert (list(loader), list(loader), len(loader)) == ([1, 2], [1, 2], 2)
            assert next(run.data(iter([])), "ended") == "ended"
            with pytest.raises(TypeError, match="not an iterator"):
                next(loader)
            with pytest.raises(TypeError, match="a loader or a function, not 3"):
                run.data(3)


@pytest.mark.parametrize("plan", [{"steps": 4}, {"epochs": 2}])
def test_a_run_that_outlives_its_plan_says_so_and_has_no_eta(log, plan):
    monitor, seen = TimeMonitor(log_seconds=0.02), []
    on_fake_clock(monitor)
    with track(monitor, **plan) as run:
        for _ in range(4):
            for _ in run.train([0, 1]):
                monitor._clock.advance(1)
                seen.append(monitor.progress)
        wait_until(lambda: log.having("goes on past its planned 4 steps"))
    assert (seen[3].percent, seen[3].eta_seconds) == (75, 1)
    assert {(each.percent, each.eta_seconds, each.train_steps) for each in seen[6:]} == {
        (None,) * 3
    }
    assert (monitor.progress.percent, monitor.progress.train_steps) == (100, 8)
    assert len(log.having("past its planned")) == 1


@pytest.mark.parametrize("how", ["wrapped", "in place", "in place, later", "with the loss"])
def test_the_parts_of_a_compiled_model(monitor, how):
    torch._dynamo.reset()
    model = call = Model()
    options = {"backend": "aot_eager", "fullgraph": True}
    if how == "wrapped":
        model = call = torch.compile(model, **options)
    elif how == "in place":
        model.compile(**options)
    elif how == "with the loss":
        call = torch.compile(lambda rows: model(rows).square(), **options)
    with track(monitor, model=model) as run:
        if how == "in place, later":
            model.compile(**options)
        for _ in run.train(range(4)):
            call(run.data(get_batch)()).sum().backward()
            clock.advance(5)
    expected = {"data": 1, "forward": 2, "backward": 3, "optimizer": 0, "other": 5}
    assert monitor.progress.phase_seconds == expected


@pytest.mark.parametrize(
    "several", [list, torch.nn.ModuleList, lambda models: dict(enumerate(models))]
)
def test_a_teacher_is_forward_and_an_evaluation_is_not(monitor, several):
    teacher, student = Model().eval(), Model()
    with track(monitor, model=several([teacher, student])) as run:
        for _ in run.train(range(4)):
            with torch.no_grad():
                target = teacher(torch.ones(2))
            clock.advance(5)
            (student.train()(torch.ones(2)) - target).sum().backward()
            with torch.no_grad():
                student.eval()(torch.ones(2))
    expected = {"data": 0, "forward": 4, "backward": 3, "optimizer": 0, "other": 7}
    assert monitor.progress.phase_seconds == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_runs_again_in_backward(monitor, reentrant):
    from torch.utils.checkpoint import checkpoint

    model, rows = Model(), torch.ones(2, requires_grad=True)
    with (
        track(monitor, model=model) as run,
        torch.utils.checkpoint.set_checkpoint_early_stop(False),
    ):
        for _ in run.train(range(3)):
            checkpoint(model, rows, use_reentrant=reentrant).sum().backward()
    parts = monitor.progress.phase_seconds
    assert (parts["forward"], parts["backward"], parts["other"]) == (2, 5, 0)


def test_the_example_in_nanogpts_style():
    run_example("loop_by_steps.py")
    assert events("end")[0]["phase_seconds"].keys() >= {"data", "forward", "validation"}
    assert events("pace")[-1]["train_step"] == 30


def test_the_example_in_torchtitans_style(tmp_path):
    need_pinned_torch("FSDP on a CPU")
    first, _ = run_ranks([ROOT / "examples" / "loop_fsdp.py"], cwd=tmp_path)
    assert first.having("step 10/10") and first.having("% productive"), first.output
    assert events("end")[0]["phase_seconds"]["waiting for other ranks"] > 0
    assert not first.having("training goes on")
