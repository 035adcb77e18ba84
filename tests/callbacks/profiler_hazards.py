"""Runs each way to crash torch.profiler in a process of its own, to the interpreter's exit.

Forking after the imports saves seconds for each. A hazard's folder gets `log` and `status`.
"""

import ctypes
import functools
import itertools
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch._inductor.config  # The profiler's first start would import it in every child.
from torch.profiler import profile, schedule

from stepwatch.callbacks.profiler.dist_profiler import DistProfiler
from stepwatch.callbacks.profiler.scheduled_profiler import ScheduledProfiler
from stepwatch.common.ticker import Ticker
from stepwatch.formats.progress import Progress
from stepwatch.runtime.progress.sink_worker import SinkWorker
from stepwatch.runtime.pytorch import profiler_state
from tests.callbacks.profiling import Zeros, as_validation, begin, names, traces, train
from tests.support.waiting import wait_until

HAZARDS = {}


def hazard(function):
    HAZARDS[function.__name__] = function
    return function


def two_windows(kind=ScheduledProfiler, **options):
    """Warm up in steps 1-2, record 3-4; then 6-7 and 8-9."""
    return kind(wait=1, skip_first=0, warmup=2, active=2, repeat=2, output_dir="run", **options)


def into_the_window(profiler, **place):
    begin(profiler, **place)
    for _ in range(4):
        torch.ones(2) + 1
        profiler.end_batch()
    assert torch.autograd._profiler_enabled()
    return profiler


def check_theirs(theirs):
    theirs.export_chrome_trace("theirs.json")
    assert "aten::zeros" in Path("theirs.json").read_text()


def users_profile():
    with profile() as theirs:
        torch.zeros(2)
    check_theirs(theirs)


def on_thread(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@hazard
def stopped_twice():
    profiler = into_the_window(two_windows(on_trace_ready=print))
    for _ in range(2):
        profiler.end_training()
    for _ in range(2):
        profiler.end_run()
    users_profile()


@hazard
def nested_while_recording():
    train(two_windows(), 11, each=lambda step: step == 3 and users_profile())


@hazard
def nested_in_the_last_step():
    train(two_windows(), 11, each=lambda step: step == 4 and users_profile())


@hazard
def nested_in_warm_up():
    train(two_windows(), 11, each=lambda step: step == 1 and users_profile())


@hazard
def theirs_on_another_thread():
    train(two_windows(), 11, each=lambda step: step == 3 and on_thread(users_profile))


def _spanning(first, last, kind=profile):
    theirs = []

    def each(step):
        torch.zeros(2)
        if step == first:
            theirs.append(kind().__enter__())
        if step == last:
            theirs[0].__exit__(None, None, None)
            check_theirs(theirs[0])

    train(two_windows(), 11, each=each)


@hazard
def theirs_begins_in_our_warm_up():
    _spanning(2, 5)


@hazard
def theirs_outlasts_our_window():
    _spanning(4, 5)


@hazard
def an_autograd_profiler_outlasts_our_window():
    _spanning(4, 5, lambda: torch.autograd.profiler.profile(use_kineto=True))


@hazard
def theirs_warms_up_past_our_window():
    theirs = profile(schedule=schedule(wait=0, warmup=2, active=1), on_trace_ready=check_theirs)

    def each(step):
        torch.zeros(2)
        {4: theirs.__enter__, 5: theirs.step, 6: theirs.step, 7: theirs.stop}.get(step, int)()

    train(two_windows(), 11, each=each)
    assert Path("theirs.json").exists()


@hazard
def inside_theirs():
    with profile() as theirs:
        train(two_windows(), 11, each=lambda step: torch.zeros(2))
    check_theirs(theirs)
    assert "work 10" in Path("theirs.json").read_text()


@hazard
def inside_their_warm_up():
    plan = schedule(wait=0, warmup=7, active=2, repeat=1)
    with profile(schedule=plan, on_trace_ready=check_theirs) as theirs:
        train(two_windows(), 11, each=lambda step: (torch.zeros(2), theirs.step()))
    assert Path("theirs.json").exists()


def _legacy_profile():
    with torch.autograd.profiler_legacy.profile() as theirs:
        torch.zeros(2)
    assert "aten::zeros" in [event.name for event in theirs.function_events]


def _itt():
    with torch.autograd.profiler.emit_itt():
        torch.zeros(2)


def _nvtx():
    """A build without CUDA has no NVTX to send operators to, so none is run."""
    with mock.patch("torch.cuda.synchronize"), torch.autograd.profiler.emit_nvtx():
        pass


def _autograd_profile():
    with torch.autograd.profiler.profile() as theirs:
        torch.zeros(2)
    check_theirs(theirs)


def _scheduled_profile():
    seen = []
    plan = schedule(wait=1, warmup=1, active=1, repeat=2)
    with profile(schedule=plan, on_trace_ready=lambda p: seen.append(check_theirs(p))) as theirs:
        for _ in range(6):
            torch.zeros(2)
            theirs.step()
    assert len(seen) == 2


def _profile_with_stacks():
    with profile(with_stack=True) as theirs:
        torch.zeros(2)
    check_theirs(theirs)
    assert "python_function" in Path("theirs.json").read_text()


def _in_backward(work):
    leaf = torch.ones(2, requires_grad=True)
    leaf.register_hook(lambda _: work())
    leaf.sum().backward()


def _in_a_gap(profiler, work):
    as_validation(profiler, work)


@hazard
def every_profiler_at_every_moment():
    """Our next window must record, and each operator once."""
    kinds = [users_profile, _legacy_profile, _itt, _autograd_profile, _scheduled_profile]
    places = [lambda _, work: work(), lambda _, work: on_thread(work)]
    cases = list(itertools.product(kinds, places, (1, 3)))
    cases += [(users_profile, _in_a_gap, 3), (users_profile, lambda _, w: _in_backward(w), 3)]
    cases += [(_profile_with_stacks, places[0], 3)]
    if _nvtx_works():
        cases += [(_nvtx, places[0], 1), (_nvtx, places[0], 3)]
    options = {"skip_first": 0, "warmup": 2, "active": 2, "repeat": 0, "output_dir": "run"}
    profiler = ScheduledProfiler(**options)

    def each(step):
        if step // 4 < len(cases):
            work, place, moment = cases[step // 4]
            if step % 4 == moment:
                place(profiler, work)

    train(profiler, 4 * len(cases) + 4, each=each)
    (trace,) = traces("run")
    assert names(trace, "work") == [f"work {4 * len(cases) + step}" for step in (2, 3)]
    assert torch.autograd.profiler._enable_profiler is torch._C._autograd._enable_profiler


def _nvtx_works():
    try:
        _nvtx()
    except RuntimeError:
        torch.autograd.profiler._run_on_profiler_stop()
        return False
    return True


@hazard
def theirs_with_stacks_in_ours_with_stacks():
    train(two_windows(level="full"), 11, each=lambda step: step == 3 and _profile_with_stacks())


@hazard
def theirs_waits_through_our_window():
    theirs = profile(schedule=schedule(wait=9, warmup=1, active=1))
    stack = ExitStack()
    actions = {2: lambda: stack.enter_context(theirs), 4: theirs.step, 5: stack.close}
    train(two_windows(), 11, each=lambda step: actions.get(step, int)())


def _annotation_stays_open(close):
    annotation, zeros = torch.profiler.record_function("long"), Zeros()

    def each(step):
        if step == 3:
            zeros.make_events()
            annotation.__enter__()
            zeros.make_events()
        if step in (5, 6):
            zeros.grow()
        if step == 8:
            close(lambda: annotation.__exit__(None, None, None))

    train(two_windows(), 11, each=each)
    zeros.check()


@hazard
def annotation_ends_in_the_next_window():
    _annotation_stays_open(lambda end: end())


@hazard
def annotation_ends_in_their_profile():
    def close(end):
        with profile():
            end()

    _annotation_stays_open(close)


def _huge_step():
    layer, one = torch.nn.Identity(), torch.ones(1)
    before = psutil.Process().memory_info().rss

    def each(step):
        for _ in range(250_000 if step == 4 else 0):
            layer(one).neg_()

    train(two_windows(max_events=5000), 11, each=each)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    assert peak - before < 400e6, peak - before


@hazard
def huge_step():
    _huge_step()


@hazard
def huge_step_on_a_thread():
    on_thread(_huge_step)


@hazard
def exit_while_a_daemon_thread_records():
    recording = threading.Event()

    def work():
        into_the_window(two_windows())
        recording.set()
        threading.Event().wait()

    threading.Thread(target=work, daemon=True).start()
    assert recording.wait(60)


class _SlowToFree:
    def __init__(self, seconds):
        self.sleep = functools.partial(time.sleep, seconds)

    def __del__(self):
        self.sleep()


@hazard
def exit_while_an_ended_thread_frees_its_state():
    def work():
        train(two_windows(), 11)
        profiler_state.keep_in_thread_state("slow", _SlowToFree(0.3))

    on_thread(work)
    sys.modules["freed_as_python_ends"] = _SlowToFree(0.6)


@hazard
def forked_children_exit():
    def fork_and_exit():
        if (child := os.fork()) == 0:
            signal.alarm(60)
            ctypes.CDLL(None).puts(b"buffered in C")
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

    train(two_windows(), 11, each=lambda step: step in (1, 3) and fork_and_exit())
    fork_and_exit()
    assert Path("log").read_text().count("buffered in C") == 3


@hazard
def two_of_ours():
    first, second = two_windows(), two_windows()
    begin(second)
    train(first, 11, each=lambda step: second.end_batch(min(step, 1)))
    second.end_run()


@hazard
def stepped_from_another_thread():
    profiler = into_the_window(two_windows())
    on_thread(lambda: profiler.end_batch())
    on_thread(profiler.end_training)
    on_thread(profiler.end_run)


@hazard
def exit_while_recording():
    into_the_window(two_windows(DistProfiler))


@hazard
def exit_in_warm_up():
    profiler = two_windows()
    begin(profiler)
    profiler.end_batch()


@hazard
def thread_ends_while_recording():
    on_thread(lambda: into_the_window(two_windows()))


@hazard
def exception_without_a_hook():
    running = [True]
    into_the_window(two_windows(), still_running=lambda: running[0])
    running[0] = False
    wait_until(lambda: not torch.autograd._profiler_enabled(), "the profiler's stop")
    wait_until(lambda: threading.active_count() == 1, "our threads' end")
    users_profile()


@hazard
def uncaught_exception():
    into_the_window(two_windows())
    raise ValueError("the job's own error")


@hazard
def ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    into_the_window(two_windows())
    signal.raise_signal(signal.SIGINT)


@hazard
def handler_raises():
    train(two_windows(on_trace_ready=lambda path: 1 / 0), 11)


@hazard
def full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
    train(two_windows(DistProfiler), 11, each=lambda step: [torch.ones(1) for _ in range(50)])


@hazard
def unwritable_run_folder():
    Path("run").write_text("a file in the folder's place stops root, too")
    train(two_windows(DistProfiler), 11)


@hazard
def unwritable_scratch():
    tempfile.tempdir = os.devnull
    train(two_windows(DistProfiler), 11)
    users_profile()


@hazard
def our_threads_sleep_from_one_window_into_the_next():
    calls = []
    ticker = Ticker("sleeper", 600, lambda: calls.append("tick"))
    sink = SinkWorker(calls.append)

    def wake_both(step):
        if step in (0, 3, 8):
            calls.clear()
            ticker.wake()
            sink.send(Progress(train_step=step))
            wait_until(lambda: len(calls) == 2)
            wait_until(lambda: ticker._woken._cond._waiters and sink._changed._waiters)

    ticker.start()
    train(two_windows(level="full"), 11, each=wake_both)


@hazard
def compiled():
    def weights(callback):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.ReLU())
        fast = torch.compile(model, backend="aot_eager")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def each(step):
            fast(torch.randn(2, 4)).sum().backward()
            optimizer.step()

        train(callback, 11, each=each)
        return model[0].weight

    plain = weights(ScheduledProfiler(scheduled=False))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert torch.equal(plain, weights(two_windows(level="full")))


def main(names):
    for name in names:
        os.mkdir(name)
        child = os.fork()
        if child == 0:
            os.chdir(name)
            log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            HAZARDS[name]()
            print("the job went on")
            return
        Path(name, "status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


if __name__ == "__main__":
    main(sys.argv[1:] or HAZARDS)
