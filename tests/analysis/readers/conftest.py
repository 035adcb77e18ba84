import pytest

from stepwatch.analysis.readers import source
from stepwatch.analysis.readers.kineto import stream


@pytest.fixture
def as_large(monkeypatch):
    """Call it to have even a small trace read as a large one: in many blocks, and skimmed."""

    def switch(chunk_bytes=4000):
        monkeypatch.setattr(source, "CHUNK_BYTES", chunk_bytes)
        monkeypatch.setattr(stream, "SMALL_TRACE_BYTES", chunk_bytes)

    return switch


@pytest.fixture(params=["small", "large"])
def either_size(request, as_large):
    if request.param == "large":
        as_large()
