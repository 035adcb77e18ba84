import lightning.pytorch as pl
import pytest
import pytorch_lightning

from stepwatch import TimeMonitor
from stepwatch.integrations.lightning._patches import PATCHES
from tests.integrations.adapters import missing_rows
from tests.support.needs import is_older
from tests.support.training import quiet_trainer


@pytest.mark.parametrize("trainer_class", [pl.Trainer, pytorch_lightning.Trainer])
def test_every_row_exists(trainer_class):
    too_new = ["fit_loop.epoch_loop._broadcast_sigterm_tensor"] * is_older("lightning", "2.5")
    trainer, logger = quiet_trainer(trainer_class), pl.loggers.MLFlowLogger
    assert (
        missing_rows(PATCHES, TimeMonitor(), trainer, MLFlowLogger=object.__new__(logger))
        == too_new
    )
