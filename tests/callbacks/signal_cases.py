"""Jobs that get a signal at step 30 of 100. Each case runs in a process of its own."""

import _signal
import asyncio
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time

import psutil

from stepwatch.callbacks.monitor.troubles import TroubleWatch
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.runtime.run import signals
from tests.support.forked import fork_each
from tests.support.helpers import helpers_of
from tests.support.waiting import wait_until


def say_the_end(progress):
    if progress.ended:
        print("SINK", progress.state, progress.percent, flush=True)


def train(at_step_30, should_stop=lambda: False):
    with track(TimeMonitor(output_dir="run", sinks=[say_the_end]), epochs=1) as run:
        for step in run.train(range(100)):
            if step == 30:
                at_step_30()
                print("after the signal", flush=True)
            if should_stop():
                break


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def without_a_handler():
    train(terminate)


def while_the_run_ends():
    """A launcher terminates a rank just as that fails of its peer's end."""
    close = TroubleWatch.close
    TroubleWatch.close = lambda *arguments: (terminate(), close(*arguments))
    train(lambda: 1 / 0)


def block():
    threading.Timer(0.05, terminate).start()
    threading.Timer(30, os._exit, [3]).start()
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):  # Like a collective, this wait returns for no signal.
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def blocked_in_c():
    train(block)


def event_loop_that_handles(number):
    loop = asyncio.new_event_loop()
    loop.add_signal_handler(number, loop.stop)
    return loop


def blocked_after_an_event_loop():
    train(lambda: (event_loop_that_handles(signal.SIGTERM).close(), block()))


def blocked_beside_an_event_loop():
    train(lambda: (event_loop_that_handles(signal.SIGUSR1), block()))


def holding_the_gil():
    def hold():
        os.system(f"(sleep 0.3; kill {os.getpid()}) &")
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    train(hold)


def with_a_handler_that_exits():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    train(terminate)


def with_a_later_handler_that_stops_the_loop():
    asked = []

    def handle_and_terminate():
        earlier = signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        assert earlier is signal.SIG_DFL
        terminate()

    train(handle_and_terminate, lambda: asked)
    assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL


def with_a_handler_that_trains_on():
    signal.signal(signal.SIGTERM, lambda *_: None)
    train(terminate)


def ignored():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    train(terminate)


def with_a_handler_in_c():
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGTERM, libc.getpid)
    train(terminate)
    terminate()


def with_an_event_loop():
    loop = event_loop_that_handles(signal.SIGTERM)
    train(terminate)
    loop.run_forever()


def with_a_later_event_loop():
    loops = []
    train(lambda: (loops.append(event_loop_that_handles(signal.SIGTERM)), terminate()))
    loops[0].run_forever()


def ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    train(lambda: os.kill(os.getpid(), signal.SIGINT) or time.sleep(60))


def terminating_its_children():
    def terminate_children():
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM

    train(terminate_children)


def after_the_run():
    train(lambda: None)
    assert signal.set_wakeup_fd is _signal.set_wakeup_fd
    assert signal.set_wakeup_fd(-1) == -1
    terminate()


def signalled_as_a_whole_job():
    def signal_the_helper():
        (helper,) = helpers_of(os.getpid())
        helper.send_signal(signal.SIGUSR1)
        wait_until(lambda: helper.status() != psutil.STATUS_RUNNING)
        time.sleep(0.1)
        assert helper.status() != psutil.STATUS_ZOMBIE

    train(signal_the_helper)


if __name__ == "__main__":
    signals.LAST_WORDS_SECONDS = 60  # For a loaded machine.
    fork_each(
        [
            holding_the_gil,
            without_a_handler,
            while_the_run_ends,
            blocked_in_c,
            blocked_after_an_event_loop,
            blocked_beside_an_event_loop,
            with_a_handler_that_exits,
            with_a_later_handler_that_stops_the_loop,
            with_a_handler_that_trains_on,
            ignored,
            with_a_handler_in_c,
            with_an_event_loop,
            with_a_later_event_loop,
            ctrl_c,
            terminating_its_children,
            after_the_run,
            signalled_as_a_whole_job,
        ]
    )
