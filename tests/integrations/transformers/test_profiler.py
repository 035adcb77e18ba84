import pytest
import torch

from tests.callbacks.profiling import assert_only_training_was_recorded, only_outside_training
from tests.integrations.adapters import (
    events,
    only_file,
    run_example,
    wait_for_our_threads_to_end,
    windows,
)
from tests.integrations.transformers.common import Hooks, Rows, adapter, tiny_trainer
from tests.support.needs import need_pinned_torch
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("no_faults")


def test_example():
    run_example("transformers_trainer.py")
    assert windows("tiny-gpt2/stepwatch")[0]["steps"] == [7, 8, 9]
    assert events("end")[0]["state"] == "finished"


def test_a_resumed_run_keeps_its_step_numbers_and_its_weights_bit_for_bit():
    need_pinned_torch("is refused by transformers for a resume")
    options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 4}
    plain = tiny_trainer([], Rows(18), **options)
    plain.train()
    callbacks = [adapter.DistProfiler(skip_first=0, warmup=1, active=2), adapter.TimeMonitor()]
    resumed = tiny_trainer(callbacks, Rows(18), **options)
    resumed.train("out/checkpoint-4")
    assert windows()[0]["steps"] == [5, 6]
    assert all(map(torch.equal, plain.model.parameters(), resumed.model.parameters()))


def test_an_exception_in_mid_window_leaves_no_profiler_running():
    def fail(state, _):
        if state.global_step == 3:
            raise KeyError("planted")

    profiler = adapter.ScheduledProfiler(skip_first=0, warmup=1, active=9)
    with pytest.raises(KeyError):
        tiny_trainer([profiler, Hooks(on_step_end=fail)], Rows(9)).train()
    wait_for_our_threads_to_end()
    assert not torch.autograd._profiler_enabled()
    assert only_file("*.pt.trace.json.gz")


def test_two_ranks_name_the_slow_loader_and_then_the_hang(tmp_path):
    ranks = run_ranks(["-m", "tests.integrations.transformers.two_ranks_job"], cwd=tmp_path)
    output = ranks[0].output + ranks[1].output
    assert "STRAGGLER: rank 1, data" in output, output
    assert "in hang" in output.partition("STALL culprit: rank 1, in data")[2], output
    assert "training goes on" not in output
    assert windows()[0]["straggler"]["rank"] == 1
    assert events("end")[0]["communication"] is not None


def test_evaluation_and_checkpoints_are_left_out():
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 3}
    profiler = adapter.ScheduledProfiler(skip_first=0, warmup=1, active=3)
    trainer = tiny_trainer([profiler], Rows(4), Rows(2, only_outside_training), **options)
    trainer.model.register_state_dict_pre_hook(lambda *_: only_outside_training())
    trainer.train()
    assert_only_training_was_recorded([1, 2, 3])
