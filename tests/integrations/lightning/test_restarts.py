import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment

from stepwatch import TimeMonitor
from tests.support.training import TinyModel, loader, quiet_trainer

pytestmark = pytest.mark.usefixtures("without_reports", "no_faults")


@pytest.fixture(autouse=True)
def _signal_handlers_as_before():
    """Lightning leaves its own in place when a signal has ended a fit."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def after_step(step, action):
    def hook(trainer, *_):
        if trainer.global_step == step:
            action(trainer)

    return pl.callbacks.LambdaCallback(on_train_batch_end=hook)


def fit(*callbacks, resume=None, ends_with=None, **options):
    monitor = TimeMonitor()
    trainer = quiet_trainer(callbacks=[monitor, *callbacks], max_epochs=2, **options)
    if ends_with:
        with pytest.raises(ends_with):
            trainer.fit(TinyModel(), loader(10), ckpt_path=resume)
    else:
        trainer.fit(TinyModel(), loader(10), ckpt_path=resume)
    return monitor.progress


def test_a_checkpoint_joins_the_run_that_wrote_it_wherever_that_was(log):
    save = after_step(4, lambda trainer: trainer.save_checkpoint("last.ckpt"))
    terminate = after_step(7, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    first = fit(save, terminate, ends_with=SystemExit, default_root_dir="first")
    assert (first.state, first.percent) == ("interrupted", 35)
    second = fit(resume="last.ckpt", default_root_dir="second")
    assert (second.goodput.attempts, second.goodput.redone_steps) == (2, 3)
    assert len(log.having("JOB: 2 attempts")) == 1
    assert fit(default_root_dir="first").goodput.attempts == 1


def test_a_slurm_requeue_is_an_interruption(monkeypatch):
    scontrol = Path("scontrol")
    scontrol.write_text('#!/bin/sh\necho "$@" > requeued\nkill -TERM $PPID\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    slurm = {"JOB_ID": "7", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    warn = after_step(7, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
    first = fit(warn, ends_with=SystemExit, plugins=[SLURMEnvironment()])
    assert (first.state, first.percent) == ("interrupted", 35)
    assert Path("requeued").read_text() == "requeue 7\n"
    second = fit(plugins=[SLURMEnvironment()])
    assert (second.state, second.goodput.attempts) == ("finished", 2)
