"""Progress and ETA in a Kubeflow TrainJob's status.

Kubeflow Trainer sets KUBEFLOW_TRAINER_SERVER_URL, _CA_CERT and _TOKEN in the pod, and nothing
else is needed. Read the result with: kubectl get trainjob NAME -o yaml
"""

import time

from stepwatch.integrations.loop import TimeMonitor, track

with track(TimeMonitor(), epochs=1) as run:
    for _batch in run.train(range(30)):
        time.sleep(0.02)  # Your training step.
