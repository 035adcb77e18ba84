"""Three production jobs from "Understanding Stragglers in Large Model Training" (OSDI 2025)."""

import numpy as np
import pytest

from stepwatch.runtime.stragglers.layout import PipelineRole
from stepwatch.runtime.stragglers.step_table import BUSY, COLLECTING, COLUMNS, WHOLE
from tests.runtime.stragglers.replay import Replay
from tests.support.needs import need_public_data


def replayed(name):
    rows = np.genfromtxt(need_public_data("stragglers") / name, delimiter=",", names=True)
    rows = rows.reshape(len(set(rows["step"])), -1).T
    tables = np.zeros((*rows.shape, COLUMNS))
    columns = {1: "forward", 2: "backward", 3: "optimizer", WHOLE: "step", COLLECTING: "gc"}
    for column, part in columns.items():
        tables[:, :, column] = rows[f"{part}_seconds"]
    tables[:, :, BUSY] = np.nan
    replay = Replay(tables, roles=[PipelineRole(stage=int(stage)) for stage in rows["stage"][:, 0]])
    found = replay.findings(every=1)
    print(*(f"{step}: {each.message}" for step, each in found), *replay.losses(), sep="\n")
    return found, [loss for loss in replay.losses() if loss.kind != "communication"]


def test_a_slow_worker():
    [(step, found)], [loss] = replayed("slow-worker.csv")
    assert (found.kind, found.ranks, step) == ("straggler", (0,), 4)
    assert "a slower device" in found.message
    assert [found.figures["cost_share"], loss.share] == pytest.approx([0.49] * 2, abs=0.08)


def test_a_heavy_last_stage():
    [(_, found)], [loss] = replayed("heavy-last-stage.csv")
    assert found.message.startswith("IMBALANCE: stage 3, ranks 6-7, works 1.4 s against 8")
    assert "probe" not in found.message
    assert [found.figures["cost_share"], loss.share] == pytest.approx([0.15] * 2, abs=0.08)


def test_uneven_sequences():
    [(_, stage), (_, turns)], losses = replayed("uneven-sequences.csv")
    assert stage.message.startswith("IMBALANCE: stage 1, ")
    assert turns.message.startswith("IMBALANCE: ranks take turns, ")
    said = stage.figures["cost_share"] + turns.figures["cost_share"]
    assert [loss.cause for loss in losses] == ["ranks taking turns", "heavier stage 1"]
    assert [said, sum(loss.share for loss in losses)] == pytest.approx([0.35] * 2, abs=0.08)
