import csv

import pytest
from lightning.pytorch.loggers import CSVLogger

from stepwatch import TimeMonitor
from tests.support.training import TinyModel, loader, quiet_trainer

pytestmark = pytest.mark.usefixtures("without_reports", "no_faults")


class Logging(TinyModel):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx))
        return loss


def rows_of(table, monitor):
    trainer = quiet_trainer(callbacks=[monitor], logger=table, max_epochs=1, log_every_n_steps=5)
    trainer.fit(Logging(), loader(15))
    assert list(trainer.logged_metrics) == ["loss"]
    with open(f"{table.log_dir}/metrics.csv") as file:
        return list(csv.DictReader(file))


def test_our_figures_share_the_row_of_the_modules_own():
    rows = rows_of(CSVLogger("csv"), TimeMonitor(work=lambda batch: batch.numel()))
    assert [(int(row["step"]), bool(row["loss"])) for row in rows] == [(4, 1), (9, 1), (14, 1)]
    for row in rows:
        samples, tokens = (float(row[f"stepwatch/{n}_per_second"]) for n in ("samples", "tokens"))
        assert tokens / samples == pytest.approx(4)
