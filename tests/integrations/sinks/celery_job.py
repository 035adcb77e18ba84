"""A worker's tasks: the example's, and ones that hand their sink on."""

import pickle

from stepwatch.integrations.sinks import CelerySink
from tests.integrations.sinks import common

app = common.run_example_here("sink_celery.py")["app"]


@app.task(name="spawn", bind=True)
def spawn(task):
    common.deliver_in_spawned_process(CelerySink(), common.HALFWAY)
    return task.backend.get_task_meta(task.request.id)


@app.task(name="fail")
def fail():
    with open("sink.pickle", "wb") as file:
        pickle.dump(CelerySink(), file)
    raise KeyError("planted")
