"""The monitor without a framework, driven as OpenVINO Training Extensions drives its own."""

import time

from stepwatch.callbacks import TimeMonitor

monitor = TimeMonitor(num_epoch=2, num_train_steps=10, update_progress_callback=print)
monitor.on_train_begin()
for epoch in range(2):
    monitor.on_epoch_begin(epoch)
    for batch in range(10):
        monitor.on_train_batch_begin(batch)
        time.sleep(0.01)  # Your training step.
        monitor.on_train_batch_end(batch)
    monitor.on_epoch_end(epoch)
monitor.on_train_end()
