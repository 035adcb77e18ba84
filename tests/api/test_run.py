"""`stepwatch run` and `stepwatch stacks`, on scripts that know nothing of stepwatch."""

import json
import re
import sys
from pathlib import Path

import pytest

from stepwatch._cli import main
from tests.support.needs import need_module
from tests.support.ranks import Process, Ranks

PLAIN = """
import os, sys, time, torch, torch.distributed as dist

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 20
    def __getitem__(self, index):
        if index == 10 and dist.get_rank() == 1:
            wait_for("go on")
        return torch.ones(4)

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizers = [torch.optim.SGD([each], 0.1) for each in model.parameters()]
for rows in torch.utils.data.DataLoader(Rows()):
    model(rows).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
print("done", __name__, sys.argv[1:])
dist.destroy_process_group()
"""
FRAMEWORKS = """
import torch
rows = torch.ones(6, 4)

class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}

import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(4, 1)
    def training_step(self, batch):
        return self.net(batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(Module(), torch.utils.data.DataLoader(rows))

import keras

model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(rows, rows[:, :1], 2, 1, 0, None)

import transformers

arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=2, report_to=[])
transformers.Trainer(Net(4, 1), arguments, train_dataset=[{"x": rows[0]}] * 16).train()
"""


def command(source, *options):
    Path("script.py").write_text(source)
    return ["-m", "stepwatch", "run", "--output-dir", "run", *options, "script.py"]


def started():
    logs = sorted(Path("run/events").glob("*/rank-0.jsonl"))
    return [json.loads(log.read_text().partition("\n")[0]) for log in logs]


def test_a_plain_script_counts_optimizer_steps_and_its_hang_is_named(capsys):
    arguments = command(PLAIN, "--stall-seconds", "2", "--steps", "20")
    with Ranks([*arguments, "--steps", "x"]) as ranks:
        ranks.wait_for("STALL culprit")
        assert main(["stacks", "run"]) == main(["stacks", "run", "--json"]) == 0
        Path("go on").touch()
        first, second = ranks.wait()
    assert "STALL culprit: rank 1, in data at step 11: script.py:6 in wait_for" in first.output
    assert (first.status, second.status) == (0, 0)
    assert "done __main__ ['--steps', 'x']" in second.output
    assert "step 20/20" in first.output and "fit finished" in first.output
    text, _, as_json = capsys.readouterr().out.partition("\n{")
    assert re.search(r"rank 0: waiting for .*, in backward at step 11: script.py:21", text)
    assert re.search(r"Stack of rank 1, training thread(.|\n)*time.sleep\(0.05\)", text)
    assert [rank["activity"] for rank in json.loads("{" + as_json)["ranks"]] == ["waiting", "stuck"]
    assert not Path("run/stacks").exists()


RESUMED = """
import torch

weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.AdamW([weight])
moments = {"exp_avg": torch.zeros(1), "exp_avg_sq": torch.zeros(1)}
state = {0: {"step": torch.tensor(60.0), **moments}}
optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
for _ in range(30):
    weight.sum().backward()
    optimizer.step()
"""


def test_a_resumed_plain_script_goes_on_from_its_optimizers_count():
    with Process([sys.executable, *command(RESUMED, "--steps", "90")], forked=True) as process:
        outcome = process.wait()
    assert outcome.status == 0 and outcome.having("100.0% | epoch 1/1 | step 90/90")


def test_it_attaches_to_each_framework():
    for name in ("keras", "transformers"):
        need_module(name)
    with Process([sys.executable, *command(FRAMEWORKS)], forked=True) as process:
        outcome = process.wait()
    assert outcome.status == 0 and "training goes on" not in outcome.output, outcome.output
    fits = [start["framework"] for start in started() if start["stage"] == "fit"]
    assert fits == ["Lightning", "Keras on torch", "Hugging Face Trainer"]
    assert len(outcome.having("fit finished")) == 3


@pytest.mark.parametrize(
    ("source", "status", "says"),
    [("open('nowhere')", 1, "FileNotFoundError"), ("raise SystemExit(7)", 7, "")],
)
def test_the_scripts_end_is_its_own(source, status, says):
    with Process([sys.executable, *command(source)]) as process:
        outcome = process.wait()
    assert outcome.status == status and says in outcome.output
    assert "stepwatch: " not in outcome.output and not Path("run").exists()


def test_unusable_input_gets_its_cause(capsys):
    Path("script.py").touch()
    assert main(["run", "nowhere.py"]) == main(["run", "--on-stall", "x", "script.py"]) == 2
    assert main(["stacks", "."]) == 2
    complaints = capsys.readouterr().err.splitlines()
    assert "nowhere.py" in complaints[0] and "on_stall must be" in complaints[1]
    assert "not the folder of a running job with a TimeMonitor" in complaints[2]
