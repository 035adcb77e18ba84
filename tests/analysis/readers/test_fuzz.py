"""Seeded fuzzing. STEPWATCH_FUZZ_ROUNDS raises the number of cases."""

import gzip
import json
import os
import pickle
import random

import numpy as np
import pytest

from stepwatch.analysis.readers.kineto.reader import read_events
from stepwatch.analysis.readers.kineto.repair import Repair
from stepwatch.common.errors import InputError
from tests.analysis.readers.test_gloo import call, work
from tests.analysis.readers.traces import essence, job, kineto_text, read_bytes, training

ROUNDS = range(int(os.environ.get("STEPWATCH_FUZZ_ROUNDS", "60")))
KEYS = {
    **job(groups={"0": [0, 1, 2, 3], "1": [1, 3]}, backend="cpu:gloo,cuda:nccl"),
    "baseTimeNanoseconds": 1711964646000000000,
    "stepwatch": {
        "groups": [{"name": "1", "ranks": [1, 3]}],
        "collectives": [{"id": 5, "group": "1", "seq": 9}],
    },
}
SPLINTERS = [*(bytes([byte]) for byte in b'"\\{}[],:\0\n\xff-e'), b'},{"ph":', b"\\ud800", b"e999"]
ODD_VALUES = [
    None, True, -1, 0, 1.5, 10**30, 1e300, "", "x", "-1", "[0, ...]", [], [[]], [[-1]], [[[2], 3]],
    [["a"]], [10**9] * 4, [[10**9] * 40], {}, {"a": 1}, [{}], "\ud800", "9" * 5000,
]  # fmt: skip
ARGUMENTS = [
    "Collective name", "In msg nelems", "Out msg nelems", "dtype", "In split size", "Group size",
    "Process Group Name", "Process Group Ranks", "Global rank start", "Global rank stride", "Seq",
    "Src Rank", "Dst Rank", "Input Dims", "Input type", "Concrete Inputs", "correlation",
    "External id", "finished",
]  # fmt: skip


def mixed_events():
    events = training(2)
    for at, name in enumerate(["allreduce_", "reduce_scatter_", "alltoall_base_", "send"]):
        events += [call(3000 + 50 * at, 8, name), work(3002 + 50 * at, 8, External_id=5 + at)]
    return events


def read_or_refuse(text):
    """Whatever the bytes, the reader gives a sound summary or one line that names the file."""
    try:
        summary = read_bytes(text)
    except InputError as error:
        assert str(error).startswith("trace.json: ") and "\n" not in str(error)
        return None
    assert essence(pickle.loads(pickle.dumps(summary))) == essence(summary)
    assert all(0 <= each.start <= each.end <= summary.duration for each in summary.collectives)
    for intervals in (summary.compute, *summary.phases.values()):
        assert np.isfinite(intervals).all() and (np.diff(intervals.ravel()) >= 0).all()
    return summary


def random_json(rng, depth=0):
    kind = rng.randrange(6 if depth < 3 else 4)
    if kind == 0:
        return rng.choice([None, True, False, rng.randrange(-99, 99), rng.random() * 1e-7])
    if kind < 4:
        pieces = ['"', "\\", "}", "{", "]", "[", ",", ":", " ", "a", "é", "😀", "\n", '},{"ph":']
        return "".join(rng.choices(pieces, k=rng.randrange(6)))
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 4:
        return items
    return {rng.choice(["name", "ph", "ts", "traceEvents", 'a"b', "}", ""]): x for x in items}


def random_layout(rng, value):
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\r\n", " :\t")])
    options = {"indent": rng.choice([None, 0, 2, 5]), "sort_keys": rng.random() < 0.2}
    return json.dumps(value, separators=separators, ensure_ascii=rng.random() < 0.5, **options)


def test_repair_leaves_valid_json_as_it_is():
    for seed in ROUNDS:
        rng = random.Random(seed)
        for _ in range(10):
            value = {"a": random_json(rng), "b": [random_json(rng)]}
            repair = Repair(random_layout(rng, value).encode())
            assert (json.loads(repair.value()), repair.repairs) == (value, set()), seed


def test_valid_json_in_any_layout_and_blocks_of_any_size_reads_the_same(as_large):
    expected = essence(read_bytes(kineto_text(mixed_events(), KEYS)))
    for seed in ROUNDS:
        rng = random.Random(seed)
        events = mixed_events()
        for each in rng.sample(events, 20):
            each.setdefault("args", {})["extra"] = random_json(rng)
        if rng.random() < 0.5:
            rng.shuffle(events)
        keys = [*KEYS.items(), ("traceEvents", events), ("INFO", random_json(rng))]
        as_large(rng.choice([64, 500, 3000, 9000]))
        summary = read_bytes(random_layout(rng, dict(rng.sample(keys, len(keys)))).encode())
        assert (essence(summary), summary.warnings) == (expected, []), seed
        assert [each for block in read_events("trace.json") for each in block] == events, seed


def test_a_cut_anywhere_keeps_every_whole_event_before_it(as_large):
    events = mixed_events()
    text = kineto_text(events, KEYS)
    for seed in ROUNDS:
        rng = random.Random(seed)
        as_large(rng.choice([500, 3000, 1 << 20]))
        kept = text[: rng.randrange(text.index(b"\n  }") + 4, len(text))]
        summary = read_or_refuse(kept)
        assert [each.split(";")[0] for each in summary.warnings] == ["the file is cut off"], seed
        found = [each for block in read_events("trace.json") for each in block]
        assert found == events[: kept.count(b"\n  }")], seed


def test_damaged_bytes_cost_only_the_events_near_them(as_large):
    events = mixed_events()
    text = kineto_text(events, KEYS)
    for seed in ROUNDS:
        rng = random.Random(seed)
        as_large(rng.choice([500, 3000, 1 << 20]))
        damaged, wounds = bytearray(text), rng.randint(1, 4)
        for _ in range(wounds):
            at = rng.randrange(text.index(b"\n  }"), len(damaged))
            damaged[at : at + rng.choice([0, 1, 1, 30])] = rng.choice([b"", *SPLINTERS])
        assert read_or_refuse(damaged) is not None, seed
        found = [each for block in read_events("trace.json") for each in block]
        assert sum(each not in found for each in events) <= 3 * wounds, seed


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_damage_anywhere_never_crashes(as_large, pack):
    stored = pack(kineto_text(mixed_events()[-12:], KEYS))
    for seed in ROUNDS:
        rng = random.Random(seed)
        as_large(rng.choice([100, 1 << 20]))
        damaged = bytearray(stored)
        for _ in range(rng.choice([1, 3, 40])):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randrange(3)] = rng.choice([rng.randbytes(2), *SPLINTERS])
        read_or_refuse(damaged)


def test_values_of_any_type_in_any_place_never_crash():
    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    for seed in ROUNDS:
        rng = random.Random(seed)
        events, keys = mixed_events(), json.loads(json.dumps(KEYS))
        talking = [each for each in events if any(w in each["name"] for w in ("cl", "c10d", "oo"))]
        targets = rng.sample(list(places(keys)), 3) + rng.sample(list(places(events)), 10)
        targets += [(rng.choice(talking)["args"], rng.choice(ARGUMENTS)) for _ in range(40)]
        for holder, key in targets:
            holder[key] = rng.choice([*ODD_VALUES, 2, 4, "float", "1", "allgather", "send"])
        assert read_or_refuse(json.dumps({**keys, "traceEvents": events}).encode()), seed
