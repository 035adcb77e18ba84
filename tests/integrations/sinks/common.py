import multiprocessing
import pickle
import runpy
import traceback
import urllib.request

import pytest

from stepwatch.formats.progress import Alert, Progress
from stepwatch.integrations.sinks import SinkError, _prefect
from stepwatch.runtime.progress import http_post, sink_worker
from tests.support.ranks import ROOT, run_python

EXAMPLES = ROOT / "examples"
SECRET = "hunter2-b64f"
STALL = Alert("stall", "STALL on rank 0: 31 s in data", 84, (0,), "data", 1)
STRAGGLER = Alert("straggler", "STRAGGLER: rank 3, backward", 90, (3,), "backward", 2)
HALFWAY = Progress(
    percent=42.9,
    eta_seconds=161.4,
    train_step=84,
    train_steps=200,
    step=84,
    steps=200,
    run_id="run-1",
    step_seconds=0.125,
    last_step_seconds=0.25,
    last_step_time=1.7e9,
    phase_seconds={"data": 0.025, "forward": 0.1},
)


def be_patient():
    """On a loaded machine a server can take longer than a real run would wait for it."""
    sink_worker.FINAL_WAIT_SECONDS = http_post.TIMEOUT_SECONDS = _prefect.TIMEOUT_SECONDS = 120


def run_example_here(name, run_name=None):
    be_patient()
    return runpy.run_path(str(EXAMPLES / name), run_name=run_name)


def run_example(name, env=None):
    code = f"from {__name__} import run_example_here; run_example_here({name!r}, '__main__')"
    return run_python(["-c", code], env=env)


def deliver_in_spawned_process(sink, progress):
    """As under ddp_spawn: the sink is pickled into a new interpreter and opened there."""
    child = multiprocessing.get_context("spawn").Process(target=_deliver, args=(sink, progress))
    child.start()
    child.join(180)
    child.kill()
    assert child.exitcode == 0


def _deliver(sink, progress):
    be_patient()
    sink.open()
    sink(progress)


def failure_of(sink, progress=HALFWAY):
    """The error's text, after checking that SECRET is nowhere in it or in the sink."""
    with pytest.raises(SinkError) as caught:
        sink(progress)
    assert caught.value.__context__ is None
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + repr(vars(sink))
    assert SECRET.encode() not in pickle.dumps(sink)
    return str(caught.value)


def fetch(url, body=None):
    """The page, or None while its server does not answer."""
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=60) as response:
            return response.read().decode()
    except OSError:
        return None
