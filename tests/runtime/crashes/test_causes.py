import os
import signal

import pytest
import torch.distributed as dist

from stepwatch.runtime.crashes.black_box import IS_OPEN, IS_STALLED, STEPS_DONE, BlackBox
from stepwatch.runtime.crashes.coroner import Death
from stepwatch.runtime.crashes.exceptions import describe, follows_from_another_rank
from stepwatch.runtime.crashes.post_mortem import report_death

GB = 10**9
SEGFAULT = b"""Fatal Python error: Segmentation fault

Current thread 0x0000002a (most recent call first):
  File "/job/ops.py", line 12 in fused
"""


@pytest.mark.parametrize(
    ("error", "follows"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [::1]:4"), True),
        (RuntimeError("[gloo/transport/tcp/buffer.cc:81] Timed out waiting 1800000ms"), True),
        (dist.DistBackendError("NCCL error: remote process exited or a network error"), True),
        (dist.DistBackendError("NCCL communicator was aborted on rank 3"), True),
        (dist.DistNetworkError("Failed to recv, got 0 bytes"), True),
        (dist.DistBackendError("NCCL error: unhandled cuda error"), False),
        (RuntimeError("DataLoader timed out after 5 seconds"), False),
        (ConnectionResetError("Connection reset by peer"), False),
    ],
)
def test_errors_that_only_follow_are_known_also_when_wrapped(error, follows):
    wrapped = RuntimeError("the pipeline's stage failed")
    wrapped.__cause__ = error
    assert follows_from_another_rank(error) == follows_from_another_rank(wrapped) == follows


def test_a_description_is_one_short_line():
    assert describe(ValueError()) == "ValueError"
    assert len(describe(ValueError("x" * 10**6))) < 400
    assert describe(ValueError("\n    first\n    second")) == "ValueError: first"


def wrapped(inner_file, wrapper_file):
    inner, wrapper = {}, {}
    exec(compile("def call():\n raise ValueError('NaN')", inner_file, "exec"), inner)
    source = "def call(f):\n try: f()\n except Exception as e: raise OSError('failed') from e"
    exec(compile(source, wrapper_file, "exec"), wrapper)
    with pytest.raises(OSError, match="failed") as raised:
        wrapper["call"](inner["call"])
    return raised.value


@pytest.mark.parametrize(
    ("inner", "wrapper", "text"),
    [
        (
            "/job/model.py",
            "site-packages/torch/distributed/pipelining/stage.py",
            "NaN (model.py:2)",
        ),
        ("site-packages/torch/a.py", "site-packages/torch/distributed/pipelining/stage.py", "NaN"),
        ("/job/model.py", "site-packages/accelerate/a.py", "NaN (model.py:2)"),
        ("site-packages/torch/a.py", "site-packages/transformers/a.py", "failed"),
        ("/job/model.py", "/job/train.py", "failed (train.py:3)"),
    ],
)
def test_the_jobs_own_failure_is_described_and_not_a_librarys_wrapping(inner, wrapper, text):
    assert f"Error: {text}" in describe(wrapped(inner, wrapper))


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"memory": (61 * GB, 64 * GB)}, "killed by SIGKILL, at 61 GB of its 64 GB limit"),
        ({"oom_killer_ran": True, "stalled": True}, "killed by SIGKILL, as the kernel's OOM"),
        ({"status": None}, "killed, as by SIGKILL"),
        ({"status": None, "dump": SEGFAULT}, "killed by SIGSEGV (ops.py:12)"),
        ({"status": -signal.SIGABRT}, "killed by SIGABRT"),
        ({"status": -signal.SIGABRT, "stalled": True}, None),
        ({"was_to_end": True}, None),
        ({"status": None, "hears_sigterm": False}, None),
        ({"status": None, "hears_sigterm": False, "oom_killer_ran": True}, "killed, as by SIGKILL"),
        ({"status": -signal.SIGTERM}, None),
        ({"status": None, "is_open": False}, None),
    ],
)
def test_what_the_helper_says_of_a_death(facts, cause, log, no_faults):
    box, facts = BlackBox(), {"status": -signal.SIGKILL} | facts
    box.cells[STEPS_DONE], box.cells[IS_STALLED] = 89, facts.pop("stalled", False)
    box.cells[IS_OPEN] = facts.pop("is_open", True)
    os.write(box.last_stacks, facts.pop("dump", b""))
    papers = {"run_id": "id", "rank": 5, "world_size": 6, "host": "node2", "training_thread": 42}
    papers |= {"folder": os.getcwd(), "notice": "notice", "sinks": ""}
    death = Death(papers, box.shared.fileno(), box.last_stacks, 0, None, False, False)
    for _ in range(2):  # The second is another rank's helper, which finds the notice.
        report_death(death._replace(**facts))
    box.close()
    assert len(log.lines) == bool(cause)
    assert not cause or f"CRASH: rank 5, on node2 at step 90: {cause}" in log.text
