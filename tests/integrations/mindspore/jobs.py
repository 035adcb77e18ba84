"""Real MindSpore jobs, run by the Python that has it. Each prints what its monitor said."""

import json
import os
import sys
import time

import mindspore
import msgspec
import numpy as np
from mindspore import communication, nn, train

from stepwatch.integrations.mindspore import TimeMonitor
from stepwatch.integrations.mindspore._patches import PATCHES


def batches(count):
    rows = [(np.ones((2, 4), np.float32), np.ones((2, 1), np.float32))] * count
    return mindspore.dataset.GeneratorDataset(rows, ["x", "y"], shuffle=False)


def model():
    net = nn.Dense(4, 1)
    return train.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 0.01), metrics={"mae"})


class AtStep(train.Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_train_step_end(self, run_context):
        if run_context.original_args().cur_step_num == self.step:
            self.act(run_context)


def plain(monitor):
    saver = train.ModelCheckpoint(
        directory="saved", config=train.CheckpointConfig(save_checkpoint_steps=6)
    )
    model().train(2, batches(6), callbacks=[monitor, saver])


def fit(monitor):
    model().fit(4, batches(5), batches(3), valid_frequency=[1, 4], callbacks=monitor)


def resumed(monitor):
    model().fit(4, batches(5), batches(3), valid_frequency=2, callbacks=monitor, initial_epoch=2)


def evaluate(monitor):
    model().eval(batches(7), callbacks=monitor)


def ignored_sink(monitor):
    model().train(2, batches(6), callbacks=monitor, dataset_sink_mode=True, sink_size=2)


def sink(monitor):
    """MindSpore's own loop for a device. A CPU has no data queue, so this stands in for one."""

    class Queue:
        def __iter__(self):
            yield mindspore.ops.ones((2, 4)), mindspore.ops.ones((2, 1))

        def sink_size(self):
            return 4

        continue_send = stop_send = release = lambda self: None

    trained = model()
    trained._exec_preprocess = lambda **_: (Queue(), trained._train_network)
    trained._train_process = lambda epoch, data, hooks, state, first, validation: (
        trained._train_dataset_sink_process(epoch, data, hooks, state, 4, first, validation)
    )
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    try:
        trained.train(5, batches(8), callbacks=monitor, dataset_sink_mode=True, sink_size=4)
    finally:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)


def stopped(monitor):
    stop = AtStep(8, lambda context: context.request_stop())
    model().train(3, batches(6), callbacks=[monitor, stop])


def failed(monitor):
    try:
        model().train(2, batches(6), callbacks=[monitor, AtStep(3, lambda _: 1 / 0)])
    except ZeroDivisionError:
        return
    raise AssertionError("the job's exception was lost")


def stalled(monitor):
    def hang(_):
        deadline = time.monotonic() + 60
        while not stalls and time.monotonic() < deadline:
            time.sleep(0.05)  # Hangs here.

    stalls = []
    monitor.stall_seconds, monitor.stall_factor, monitor.on_stall = 1.0, 2.0, stalls.append
    model().train(1, batches(40), callbacks=[monitor, AtStep(30, hang)])


def two_ranks(monitor):
    communication.init()
    mindspore.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    late = int(os.environ["RANK_ID"]) == 1
    monitor.stall_seconds, monitor.stall_factor = 1.0, 2.0
    model().train(2, batches(20), callbacks=[monitor, AtStep(30, lambda _: time.sleep(3 * late))])


if __name__ == "__main__":
    mindspore.set_device("CPU")
    saver = sys.modules[train.ModelCheckpoint.__module__]
    owners = {"CallbackManager": train.callback._CallbackManager, "ModelCheckpoint's module": saver}
    for key, patches in PATCHES.items():
        assert all(callable(getattr(owners[key], each.path)) for each in patches)
    for name in sys.argv[1:]:
        sent, save = [], saver.save_checkpoint
        print(f"=== {name}", flush=True)
        monitor = TimeMonitor(sinks=[sent.append], progress_seconds=0, output_dir=name)
        globals()[name](monitor)
        assert saver.save_checkpoint is save and not monitor.is_running
        with open(f"{name}-{os.environ.get('RANK_ID', 0)}.json", "w") as file:
            json.dump(msgspec.to_builtins([*sent, monitor.progress]), file)
    assert "torch" not in sys.modules
