"""A worker's tasks: the example's, and ones that hand their sink on."""

import json
import os
import pickle
from pathlib import Path

from celery import Celery
from celery.backends.redis import RedisBackend

from stepwatch.integrations.sinks import CelerySink
from tests.integrations.sinks import common

app = common.run_example_here("sink_celery.py")["app"]


@app.task(name="spawn", bind=True)
def spawn(task):
    common.deliver_in_spawned_process(CelerySink(), common.HALFWAY)
    return task.backend.get_task_meta(task.request.id)


# A backend of the task's own, with a transport option: its keys have a prefix.
other = Celery(set_as_current=False)
other.conf.result_backend_transport_options = {"global_keyprefix": "own-"}


@app.task(name="own", bind=True, backend=RedisBackend(app=other, url=app.conf.result_backend))
def own(task):
    seen = []
    for deliver in (CelerySink.__call__, common.deliver_in_spawned_process):
        task.backend.forget(task.request.id)
        deliver(CelerySink(), common.HALFWAY)
        seen += [each.get_state(task.request.id) for each in (task.backend, app.backend)]
    Path("own.txt").write_text(" ".join(seen))


@app.task(name="fail")
def fail():
    pickled = pickle.dumps(CelerySink())
    secrets = {name: os.environ[name] for name in os.environ if "STEPWATCH_SECRET" in name}
    Path("sink.pickle").write_bytes(pickled)
    Path("secrets.json").write_text(json.dumps(secrets))
    raise KeyError("planted")
