"""One rank of the fault matrix: `python -m tests.faults.job FOLDER FAULT...`.

It trains once per fault, with a real framework on gloo. Rank 0 hosts the store.
"""

import logging
import os
import sys
import threading
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.faults import traps
from tests.support.ranks import store_on_loopback


class Rows(Dataset):
    def __init__(self, trap, length, stride=1):
        self.trap, self.length, self.stride = trap, length, stride

    def __len__(self):
        return self.length * self.stride

    def __getitem__(self, index):
        place = "worker" if torch.utils.data.get_worker_info() else "data"
        self.trap.at(place, index // self.stride)()
        return torch.ones(4)


class ShortRows(IterableDataset):
    """A shard that is shorter on one rank, as no `len` gives away."""

    def __init__(self, trap, length):
        self.trap, self.length = trap, length

    def __iter__(self):
        yield from [torch.ones(4)] * (self.trap.fault.batch if self.trap.is_here else self.length)
        if self.trap.is_here:
            self.trap.mark_sprung()


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context, values, trap):
        context.trap = trap
        trap.at("forward")()
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        context.trap.at("backward")()
        context.trap.batch += 1
        return gradient, None


class Net(torch.nn.Module):
    def __init__(self, trap):
        super().__init__()
        self.layer, self.trap = torch.nn.Linear(4, 1), trap

    def forward(self, rows):
        return Gate.apply(self.layer(rows), self.trap).square().mean()


def steps_of(fault):
    return fault.batch + (70 if fault.is_of_pace else 12)


def loader_of(trap):
    fault = trap.fault
    rows = (ShortRows if fault.how == "run out" else Rows)(trap, steps_of(fault))
    return DataLoader(rows, num_workers=2 if fault.place == "worker" and trap.is_here else 0)


def train_in_lightning(trap, options):
    import lightning.pytorch as pl

    from stepwatch import TimeMonitor
    from tests.support.training import quiet_trainer

    class SlowDisk(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **keywords):
            trap.at("checkpoint", trap.fault.batch)()
            super().save_checkpoint(*arguments, **keywords)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(trap)

        def training_step(self, batch, batch_idx):
            return self.net(batch)

        def validation_step(self, batch, batch_idx):
            trap.at("validation", batch_idx)()
            self.log("loss", 0.0, sync_dist=True)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            trap.at("hook", batch_idx)()
            if batch_idx == trap.fault.batch and trap.fault.place == "checkpoint":
                self.trainer.save_checkpoint(trap.folder / "weights.ckpt")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    validates = trap.fault.place == "validation"
    trainer = quiet_trainer(
        callbacks=[TimeMonitor(**options)],
        strategy="ddp",
        devices=dist.get_world_size(),
        max_epochs=1,
        plugins=[SlowDisk()],
        use_distributed_sampler=False,
        limit_val_batches=None if validates else 0,
        val_check_interval=6 if validates else None,
    )
    trainer.fit(Module(), loader_of(trap), DataLoader(torch.ones(10, 4)))


def train_in_loop(trap, options):
    from stepwatch.integrations.loop import TimeMonitor, track

    model = torch.nn.parallel.DistributedDataParallel(Net(trap))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with track(TimeMonitor(**options), model=model, epochs=1) as run:
        for batch in run.train(loader_of(trap)):
            model(batch).backward()
            optimizer.step()
    dist.barrier()


def train_in_transformers(trap, options):
    import transformers

    from stepwatch.integrations.transformers import TimeMonitor

    class Model(Net):
        def forward(self, rows):
            return {"loss": super().forward(rows)}

    arguments = transformers.TrainingArguments(
        trap.folder / "trainer",
        per_device_train_batch_size=1,
        max_steps=steps_of(trap.fault),
        use_cpu=True,
        ddp_backend="gloo",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(
        Model(trap),
        arguments,
        data_collator=lambda rows: {"rows": torch.stack(rows)},
        train_dataset=Rows(trap, steps_of(trap.fault), dist.get_world_size()),
        callbacks=[TimeMonitor(**options)],
    ).train()


def train_in_keras(trap, options):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from stepwatch.integrations.keras import TimeMonitor

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))

        def call(self, rows):
            return self.net(rows)

    model = Model()
    model.compile("sgd", "mse")
    pairs = DataLoader(
        Rows(trap, steps_of(trap.fault)), collate_fn=lambda rows: (rows[0][None],) * 2
    )
    model.fit(pairs, callbacks=[TimeMonitor(**options)], verbose=0)


TRAINERS = {
    "lightning": train_in_lightning,
    "loop": train_in_loop,
    "transformers": train_in_transformers,
    "keras": train_in_keras,
}


def join_group():
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    port = int(os.environ["MASTER_PORT"])
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    store = dist.TCPStore("127.0.0.1", port) if rank else store_on_loopback(port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    return rank


def main():
    warnings.simplefilter("ignore")
    root, *names = sys.argv[1:]
    rank = join_group()
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    for fault in (traps.BY_NAME[name] for name in names):
        trap = traps.Trap(fault, rank, Path(root, fault.name), pids)
        print(f"== {fault.name}", flush=True)
        options = {
            "stall_seconds": traps.STALL_SECONDS,
            "stall_factor": 5.0,
            "grace_seconds": traps.GRACE_SECONDS,
            "abort_seconds": 0.0,
            "on_stall": "abort" if fault.aborts else "log",
            "output_dir": trap.folder,
        }
        TRAINERS[fault.framework](trap, options)
        dist.barrier()
    ours = [each.name for each in threading.enumerate() if each.name.startswith("stepwatch")]
    print(f"== the end\nthreads left: {ours}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
