import threading
from concurrent.futures import ThreadPoolExecutor

from stepwatch.common.frames import find_call, frames_of


def fit(action, marker="outer"):
    return action()


def test_the_innermost_call_is_found_and_only_in_its_package():
    call = fit(lambda: fit(lambda: find_call("absent", "fit", package="tests"), "inner"))
    assert (call.function, call.variables["marker"]) == ("fit", "inner")
    assert fit(lambda: find_call("fit", package="keras")) == ("", {}, None)


def test_any_thread_can_tell_a_call_that_is_over_from_the_next_one():
    with ThreadPoolExecutor(1) as pool:
        assert fit(lambda: pool.submit(find_call("fit").still_running).result(60))
        over = fit(lambda: find_call("fit"))
        assert not fit(lambda: pool.submit(over.still_running).result(60))


def test_another_threads_frames_come_innermost_first():
    here = threading.get_ident()

    def names():
        return [frame.f_code.co_name for frame in frames_of(here)]

    with ThreadPoolExecutor(1) as pool:
        seen = fit(lambda: pool.submit(names).result(60))
    assert seen.index("<lambda>") + 1 == seen.index("fit")
    assert list(frames_of(0)) == []
