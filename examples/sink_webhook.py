"""Alerts in a chat channel. One step hangs, so a stall and its end are posted.

STEPWATCH_WEBHOOK_URL=https://... python examples/sink_webhook.py
"""

import time

from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.integrations.sinks import WebhookSink

monitor = TimeMonitor(sinks=[WebhookSink()], stall_seconds=1.0)
with track(monitor, epochs=1) as run:
    for batch in run.train(range(60)):
        time.sleep(0.01)  # Your training step.
        while batch == 40 and not monitor.is_stalling():
            time.sleep(0.1)
