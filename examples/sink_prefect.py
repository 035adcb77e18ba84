"""A progress bar among the artifacts of a Prefect flow run.

prefect server start
PREFECT_API_URL=http://127.0.0.1:4200/api python examples/sink_prefect.py
"""

import time

from prefect import flow

from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.integrations.sinks import PrefectSink


@flow
def train():
    with track(TimeMonitor(sinks=[PrefectSink()]), epochs=1) as run:
        for _batch in run.train(range(30)):
            time.sleep(0.05)  # Your training step.


if __name__ == "__main__":
    train()
