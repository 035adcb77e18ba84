"""Metrics for node_exporter's textfile collector. Alert rules are in prometheus_alerts.yml.

python examples/sink_prometheus.py
prometheus-node-exporter --web.listen-address=127.0.0.1:9100 --collector.textfile.directory=metrics
"""

import time

from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.integrations.sinks import PrometheusSink

sink = PrometheusSink("metrics/example.prom", labels={"team": "vision"})
with track(TimeMonitor(sinks=[sink]), epochs=1) as run:
    for _batch in run.train(range(30)):
        time.sleep(0.02)  # Your training step.
