import os
import signal

import pytest

from tests.integrations.transformers.common import Hooks, Rows, adapter, tiny_trainer, transformers
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("without_reports", "no_faults")


@pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"),
    reason="this Trainer writes no checkpoint on SIGTERM",
)
def test_a_checkpoint_on_sigterm_is_an_interruption_that_the_resume_joins():
    def terminate(state, control):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: manager.is_checkpoint_requested)

    monitor = adapter.TimeMonitor()
    callbacks = [monitor, Hooks(on_step_end=terminate)]
    trainer = tiny_trainer(callbacks, Rows(10), enable_jit_checkpoint=True)
    handlers = trainer.callback_handler.callbacks
    (manager,) = (each.jit_manager for each in handlers if hasattr(each, "jit_manager"))
    manager.kill_wait = 0
    trainer.train()
    first = monitor.progress
    assert (first.state, first.percent) == ("interrupted", 10 * trainer.state.global_step)
    assert first.percent < 50
    tiny_trainer([monitor], Rows(10)).train(resume_from_checkpoint=True)
    assert (monitor.progress.state, monitor.progress.goodput.attempts) == ("finished", 2)


def test_a_retry_with_a_smaller_batch_is_no_failure(log):
    def run_out_of_memory(state, control):
        if trainer._train_batch_size == 2 and state.global_step == 1:
            raise RuntimeError("CUDA out of memory.")

    states = set()
    monitor = adapter.TimeMonitor(sinks=[lambda progress: states.add(progress.state)])
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 2}
    trainer = tiny_trainer([monitor, Hooks(on_step_begin=run_out_of_memory)], Rows(6), **options)
    trainer.train()
    assert (states, log.having("failed")) == ({"running", "finished"}, [])
    assert (monitor.progress.train_step, monitor.progress.goodput.attempts) == (6, 2)


def test_the_trainers_log_gets_the_rates():
    monitor = adapter.TimeMonitor(work=lambda batch: batch["input_ids"].numel())
    options = {"gradient_accumulation_steps": 2, "logging_steps": 2}
    trainer = tiny_trainer([monitor], Rows(8), **options)
    trainer.train()
    logged, progress = trainer.state.log_history[-2], monitor.progress
    tokens = logged["stepwatch/tokens_per_second"]
    assert tokens == pytest.approx(4 * logged["stepwatch/samples_per_second"])
    assert progress.samples_per_second * monitor.average_step == pytest.approx(2)
