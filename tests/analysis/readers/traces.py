"""Small traces, laid out as Kineto lays them out."""

import json
from pathlib import Path

import msgspec

from stepwatch.analysis.readers.reader import summarize

MAIN, AUTOGRAD, COMPUTE_STREAM, NCCL_STREAM = 100, 101, 7, 20
START = 5_000_000


def event(category, name, start, length, thread=MAIN, **arguments):
    """Underscores in an argument's name stand for spaces."""
    return {
        "ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread,
        "ts": START + start, "dur": length,
        "args": {key.replace("_", " "): value for key, value in arguments.items()},
    }  # fmt: skip


def annotation(name, start, length, thread=MAIN, **arguments):
    return event("user_annotation", name, start, length, thread, **arguments)


def operator(name, start, length, thread=MAIN, **arguments):
    return event("cpu_op", name, start, length, thread, **arguments)


def launched(name, launch, start, length, thread=MAIN, stream=NCCL_STREAM, **arguments):
    """A kernel and its launch, with the arrows between them."""
    arrow = {"id": launch, "pid": 1, "tid": thread, "ts": START + launch, "cat": "ac2g"}
    return [
        event("kernel", name, start, length, stream, correlation=launch, **arguments),
        {"ph": "f", **arrow, "name": "ac2g"},
        event("cuda_runtime", "cudaLaunchKernel", launch, 1, thread, correlation=launch),
        {"ph": "s", **arrow, "name": "ac2g"},
    ]


def tensor(*dims, kind="float"):
    return {"Input_Dims": [list(dims)], "Input_type": [kind]}


def training(steps=3):
    """Each step takes 1,000 us: 300 us of kernels and one all_reduce of 4,000 bytes in 150 us."""
    host, device = [], []
    for step in range(steps):
        at = 1000 * step
        host += [
            annotation(f"ProfilerStep#{step + 5}", at, 1000),
            annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", at + 1, 99),
            annotation("DistributedDataParallel.forward", at + 100, 200),
            annotation("my block", at + 110, 150),
            *(operator("aten::mm", at + 120 + 10 * n, 8, **tensor(4, 4)) for n in range(6)),
            operator("autograd::engine::evaluate_function: MmBackward0", at + 300, 300, AUTOGRAD),
            operator("c10d::allreduce_", at + 500, 40, AUTOGRAD),
            annotation("nccl:all_reduce", at + 510, 20, AUTOGRAD, **tensor(1000)),
            annotation("Optimizer.step#SGD.step", at + 800, 100),
        ]
        for n in range(6):
            name = "void gemm<{lambda(int)#1}, {lambda()#2}>(float*)"
            device += launched(name, at + 121 + 10 * n, at + 200.5 + 50 * n, 50, stream=7)
        device += launched("ncclKernel_SendRecv_RING(ncclWork*)", at + 515, at + 520, 150, AUTOGRAD)
        device.append(event("gpu_user_annotation", "nccl:all_reduce", at + 520, 150, NCCL_STREAM))
        device.append(event("gpu_memcpy", "Memcpy HtoD", at + 90, 20, COMPUTE_STREAM))
    return host + device


def job(rank=1, world_size=4, groups=None, backend="nccl"):
    info = {"backend": backend, "rank": rank, "world_size": world_size}
    if groups:
        info["pg_config"] = [
            {"pg_name": name, "backend_config": backend, "pg_size": len(ranks), "ranks": ranks}
            for name, ranks in groups.items()
        ]
    return {"distributedInfo": info}


def kineto_text(events, keys=None):
    keys = {"schemaVersion": 1, **(job() if keys is None else keys)}
    head = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in keys.items())
    body = ",\n".join(f"  {{\n    {json.dumps(each)[1:-1]}\n  }}" for each in events)
    return f'{{\n{head}  "traceEvents": [\n{body}\n  ],\n  "traceName": "t.json"\n}}'.encode()


def read_bytes(text, name="trace.json"):
    Path(name).write_bytes(text)
    return summarize(name)


def read(events, keys=None):
    return read_bytes(kineto_text(events, keys))


def essence(summary, *ignored):
    """All of a summary but its path and warnings, in a form that can be compared."""
    fields = msgspec.to_builtins(summary, enc_hook=_as_list)
    return {
        key: value for key, value in fields.items() if key not in ("path", "warnings", *ignored)
    }


def _as_list(table):
    return table.tolist() if hasattr(table, "tolist") else list(table)
