"""Progress as a Celery task's state. Start a worker, then send it the task and follow it.

export CELERY_BROKER_URL=redis://127.0.0.1:6379 CELERY_RESULT_BACKEND=redis://127.0.0.1:6379
celery --workdir examples --app sink_celery worker --pool solo
python examples/sink_celery.py
"""

import time

from celery import Celery

from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.integrations.sinks import CelerySink

app = Celery("sink_celery")


@app.task(name="train")
def train():
    with track(TimeMonitor(sinks=[CelerySink()]), epochs=1) as run:
        for _batch in run.train(range(40)):
            time.sleep(0.05)  # Your training step.
    return "trained"


def show(update):
    if update["status"] == "PROGRESS":
        print(update["result"]["state"], update["result"]["percent"])


if __name__ == "__main__":
    print(train.delay().get(on_message=show))
