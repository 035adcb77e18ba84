import faulthandler
import os
import threading

import pytest

from stepwatch import _cli
from stepwatch.analysis.hangs.lines import framework_of, users_line
from stepwatch.formats.stall_report import Frame
from stepwatch.runtime.stalls.stacks import (
    metric_being_synced,
    read_dump,
    training_frames,
    training_stack,
)
from tests.support.training import TinyModel, loader, quiet_trainer

SITE = "/env/site-packages"
SCRIPT, TRAINER, TORCH = "/job/train.py", f"{SITE}/lightning/loop.py", f"{SITE}/torch/loader.py"


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ([SCRIPT, TRAINER, TORCH, "/job/data.py", f"{SITE}/requests/api.py", os.__file__], 3),
        ([SCRIPT, TRAINER, TORCH, f"{SITE}/mine/a.py", f"{SITE}/mine/b.py", f"{SITE}/PIL/c.py"], 4),
        ([SCRIPT, TRAINER, TORCH, threading.__file__], 0),
        ([TRAINER, TORCH], None),
    ],
)
def test_the_users_line_is_the_innermost_that_is_theirs(files, line):
    found = users_line([Frame(file, depth, "function") for depth, file in enumerate(files)])
    assert (found and found.line) == line


def test_a_dump_reads_as_the_live_stack(tmp_path):
    with open(tmp_path / "dump", "w") as file:
        _, live = faulthandler.dump_traceback(file), training_stack(threading.get_ident())
    dumped = read_dump((tmp_path / "dump").read_text())[threading.get_ident()]
    assert dumped[-1].function == "test_a_dump_reads_as_the_live_stack"
    assert dumped[-1] in live


def test_the_metric_that_lightning_syncs_is_named_with_its_hook(monkeypatch):
    found = []

    def reduce(value, *args, **kwargs):
        found.append(metric_being_synced(training_frames(threading.get_ident())))
        return value

    class Model(TinyModel):
        def on_validation_epoch_end(self):
            self.log("score", 0.5, sync_dist=True)

    trainer = quiet_trainer(use_distributed_sampler=False)
    trainer.strategy.reduce = reduce
    monkeypatch.setattr(type(trainer._accelerator_connector), "is_distributed", True)
    trainer.validate(Model(), loader(1), verbose=False)
    assert "to sync the metric 'score', which on_validation_epoch_end logged" in found


def test_the_frames_of_our_command_line_are_folded_as_ours():
    for file in (_cli.__file__, _cli.__file__.replace("_cli.py", "__main__.py")):
        assert framework_of(Frame(file, 1, "main")) == "stepwatch"
