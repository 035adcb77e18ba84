"""A loop in nanoGPT's style: it counts optimizer steps, and calls a function for each batch."""

import torch

from stepwatch.integrations.loop import TimeMonitor, track

MAX_STEPS, ACCUMULATE, EVAL_EVERY = 30, 4, 10
tokens = {"train": torch.randint(64, (4096,)), "val": torch.randint(64, (512,))}
model = torch.nn.Sequential(torch.nn.Embedding(64, 32), torch.nn.Linear(32, 64))
optimizer = torch.optim.AdamW(model.parameters())


def get_batch(split):
    places = torch.randint(len(tokens[split]) - 1, (32,))
    return tokens[split][places], tokens[split][places + 1]


def loss_of(inputs, targets):
    return torch.nn.functional.cross_entropy(model(inputs), targets)


with track(TimeMonitor(), model=model, steps=MAX_STEPS, accumulate=ACCUMULATE) as run:
    get_batch = run.data(get_batch)
    for step in run.train(range(MAX_STEPS)):
        if step % EVAL_EVERY == 0:
            with torch.no_grad():
                losses = [loss_of(*get_batch("val")) for _ in run.evaluate(range(5))]
        for _ in range(ACCUMULATE):
            (loss_of(*get_batch("train")) / ACCUMULATE).backward()
        optimizer.step()
        optimizer.zero_grad()
