"""Jobs that do to their process what a monitor and a profiler must not mind."""

import contextlib
import ctypes
import fcntl
import io
import logging
import os
import pdb
import sys
import threading
import time
from pathlib import Path

import fsspec
import torch
import torch._inductor.config  # The profiler's first start would import it in every child.
from fsspec.implementations.memory import MemoryFileSystem

import stepwatch
from stepwatch.formats import run_folder
from stepwatch.integrations.loop import DistProfiler, TimeMonitor, track
from tests.support.forked import fork_each
from tests.support.waiting import wait_until

ABORTS = {"on_stall": "abort", "stall_seconds": 1, "stall_factor": 0, "abort_seconds": 1}


def train(each=lambda step: None, steps=12, profiles=True, folder="run", **options):
    model = torch.nn.Linear(4, 1)
    profilers = [DistProfiler(output_dir=folder, export_type=["text", "db"])] * profiles
    with track(TimeMonitor(output_dir=folder, **options), *profilers, model=model) as run:
        for step in run.train(range(steps)):
            model(torch.ones(4)).backward()
            each(step)


def stall_in(work, **options):
    def each(step):
        if step == 5:
            time.sleep(0.5)
            work()

    train(each, profiles=False, **ABORTS | options)


def for_five_seconds():
    until = time.monotonic() + 5
    return iter(lambda: time.monotonic() > until, True)


def fill_stderr():
    _, end = os.pipe()
    os.write(end, bytes(fcntl.fcntl(end, fcntl.F_GETPIPE_SZ)))
    os.dup2(end, 2)


def dead_mount():
    run_folder.ANSWER_SECONDS = 1.0
    os.makedirs = lambda path, *_, real=os.makedirs, **__: (
        time.sleep(999) if "run" in str(path) else real(path, exist_ok=True)
    )
    train()


def server_that_never_connects():
    class Silent(MemoryFileSystem):
        def __init__(self, **_):
            time.sleep(999)

    run_folder.ANSWER_SECONDS = 1.0
    fsspec.register_implementation("silent", Silent)
    train(folder="silent://host/run")


def full_pipe():
    fill_stderr()
    train(log_seconds=0.01)


def full_pipe_behind_the_users_handler():
    logging.basicConfig()
    fill_stderr()
    train(log_seconds=0.01)


def full_pipe_in_an_abort():
    fill_stderr()
    stall_in(lambda: time.sleep(999))


def reaps_its_children():
    def reap(step):
        child, reaped = os.fork() or os._exit(0), []
        with contextlib.suppress(ChildProcessError):
            while True:
                reaped.append(os.wait()[0])
        assert reaped == [child]
        time.sleep(0.05)

    train(reap, steps=30)


def forks_while_a_line_is_written():
    writing = threading.Event()

    class Slow(io.FileIO):
        def write(self, data):
            writing.set()
            time.sleep(0.1)
            return super().write(data)

    sys.stderr = io.TextIOWrapper(io.BufferedWriter(Slow(2, "w")), line_buffering=True)
    logging.basicConfig()
    monitor = TimeMonitor(log_seconds=0.01)
    with track(monitor) as run:
        for _ in run.train(range(5)):
            writing.clear()
            writing.wait()
            if os.fork() == 0:
                print("a corrupt sample was skipped", monitor.current_step, file=sys.stderr)
                os._exit(0)
            os.wait()


def password_in_the_url():
    class Server(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.rpartition("@")[2].lstrip("/")

    def upload(token):
        wait_until(lambda: any(name.endswith(".txt") for name in Server.store))

    fsspec.register_implementation("server", Server)
    url = "server://me:hunter2@host/run"
    train(
        lambda step: step == 11 and upload("hunter2"), folder=url, stall_seconds=2, stall_factor=0
    )
    stepwatch.report(url).save("again.html")
    Path("analysed.json").write_bytes(stepwatch.analyze(url).to_json())
    Server().get("/host/run", "run", recursive=True)


def writes_in_a_stall():
    def write():
        with open("weights", "wb", buffering=0) as file:
            [time.sleep(file.write(bytes(100_000)) / 1e6) for _ in for_five_seconds()]

    stall_in(write)


def moves_on_in_a_stall():
    def work():
        for line in range(1, 13):
            eval(compile("\n" * line + "time.sleep(0.4)", "generate.py", "exec"))

    stall_in(work)


def compiles_in_a_stall():
    os.symlink("/bin/sh", "cc1plus")
    stall_in(lambda: os.system("timeout 5 ./cc1plus -c 'while :; do :; done'"))


def writes_while_it_holds_the_gil():
    command = b"for i in $(seq 45); do printf %9999s >> weights; sleep 0.2; done"
    stall_in(lambda: ctypes.PyDLL(None).system(command))


def holds_the_gil_in_a_section():
    def save():
        with stepwatch.section("pickling"):
            ctypes.PyDLL(None).sleep(4)

    stall_in(save)


def sits_in_a_debugger():
    class Person(io.StringIO):
        def readline(self):
            time.sleep(5)
            return "continue\n"

    stall_in(lambda: (pdb.Pdb(stdin=Person(), stdout=io.StringIO()).set_trace(), 0))


def spins():
    def spin():
        while True:
            pass

    stall_in(spin)


def polls_beside_a_chatty_logger():
    def chatter():
        while True:
            Path("metrics").write_bytes(bytes(2000))
            time.sleep(0.1)

    def poll():
        while not os.path.exists("never"):
            time.sleep(0.05)

    threading.Thread(target=chatter, daemon=True).start()
    time.sleep(3)
    stall_in(poll)


if __name__ == "__main__":
    fork_each(
        [
            dead_mount,
            server_that_never_connects,
            full_pipe,
            full_pipe_behind_the_users_handler,
            full_pipe_in_an_abort,
            reaps_its_children,
            forks_while_a_line_is_written,
            password_in_the_url,
            writes_in_a_stall,
            moves_on_in_a_stall,
            compiles_in_a_stall,
            writes_while_it_holds_the_gil,
            holds_the_gil_in_a_section,
            sits_in_a_debugger,
            spins,
            polls_beside_a_chatty_logger,
        ]
    )
