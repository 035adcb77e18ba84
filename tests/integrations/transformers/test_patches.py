import pytest

from tests.integrations.adapters import missing_rows
from tests.integrations.transformers.common import Rows, adapter, tiny_trainer, transformers


@pytest.mark.parametrize("printer", ["PrinterCallback", "ProgressCallback"])
def test_every_row_exists(printer):
    from stepwatch.integrations.transformers._patches import PATCHES

    trainer, printers = tiny_trainer([], Rows(1)), getattr(transformers, printer)()
    assert missing_rows(PATCHES, adapter.TimeMonitor(), trainer, printers=printers) == []
