import lightning.pytorch as pl
import pytest
import pytorch_lightning

from stepwatch import TimeMonitor
from stepwatch.integrations.lightning._patches import PATCHES
from tests.integrations.adapters import missing_rows
from tests.support.training import quiet_trainer


@pytest.mark.parametrize("trainer_class", [pl.Trainer, pytorch_lightning.Trainer])
def test_every_row_exists(trainer_class):
    trainer, logger = quiet_trainer(trainer_class), object.__new__(pl.loggers.MLFlowLogger)
    assert missing_rows(PATCHES, TimeMonitor(), trainer, MLFlowLogger=logger) == []
