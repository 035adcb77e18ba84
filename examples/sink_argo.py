"""Progress in the Argo Workflows UI. Argo sets ARGO_PROGRESS_FILE, and nothing else is needed.

To try it without Argo: ARGO_PROGRESS_FILE=progress.txt python examples/sink_argo.py
"""

import time

from stepwatch.integrations.loop import TimeMonitor, track

with track(TimeMonitor(), epochs=1) as run:
    for _batch in run.train(range(30)):
        time.sleep(0.05)  # Your training step.
