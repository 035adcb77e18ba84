"""Measurements. Run each from the checkout: `python -m benchmarks.NAME`."""

import signal
import sys

# Unwinding ends the processes and removes the folders that a benchmark has made.
signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
