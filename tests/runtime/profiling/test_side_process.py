import os

import psutil
import pytest

from stepwatch.runtime.profiling.side_process import SideProcess, SideProcessError


def test_it_outlasts_errors_and_its_own_death_and_ends_when_closed():
    side = SideProcess()
    try:
        first = side.call(os.getpid)
        assert side.call(print, "this must not spoil the replies") is None
        with pytest.raises(SideProcessError, match="ValueError: invalid literal"):
            side.call(int, "x")
        assert side.call(os.getpid) == first != os.getpid()
        with pytest.raises(SideProcessError, match="ended with status"):
            side.call(os._exit, 3)
        second = side.call(os.getpid)
    finally:
        side.close()

    assert not psutil.pid_exists(second)
    with pytest.raises(SideProcessError, match="the run is over"):
        side.call(os.getpid)
