"""Real processes for tests and benchmarks: bounded in time, and never left behind."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from tests.support.fork_server import ForkedPython
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]
QUIET_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OMP_NUM_THREADS": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


class Outcome(NamedTuple):
    status: int
    output: str

    def having(self, text):
        return [line for line in self.output.splitlines() if text in line]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def store_on_loopback(port=0):
    """A real TCPStore server. Left to itself, torch would listen on every interface."""
    import torch
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", port), backlog=2048)
    return TCPStore(
        "127.0.0.1",
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        timeout=timedelta(seconds=120),
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.13",  # The older libuv server cannot be given a socket.
    )


def store_environment(store):
    """Makes init_process_group, and so any framework, use `store` as torchrun's ranks would."""
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }


class Process:
    """A command in a process group of its own, with stdout and stderr together in a file."""

    def __init__(self, command, env=None, cwd=None, forked=False):
        """A `forked` Python starts at once, with torch already imported."""
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        words = [str(word) for word in command]
        env = {**os.environ, **QUIET_ENVIRONMENT, "PYTHONPATH": str(ROOT), **(env or {})}
        if forked:
            self._popen = ForkedPython(words[1:], env, cwd, self._log.name)
        else:
            self._popen = subprocess.Popen(
                words,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def running(self):
        return self._popen.poll() is None

    def signal(self, number):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def wait(self, timeout=240):
        try:
            return Outcome(self._popen.wait(timeout), self.output)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout:.0f} s:\n{self.output}") from None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self._popen.wait()
        self._log.close()


class Ranks:
    """`python *arguments` once per rank, with the environment that torchrun gives.

    This process hosts the store, on loopback. With `hosted=False`, rank 0 must itself call
    `store_on_loopback(int(os.environ["MASTER_PORT"]))` and keep it before it joins the group.
    """

    def __init__(self, arguments, world_size=2, env=None, cwd=None, hosted=True, forked=True):
        self.store = store_on_loopback()
        common = {
            **store_environment(self.store),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            "GROUP_RANK": "0",
            "TORCHELASTIC_RUN_ID": "test",
            **(env or {}),
        }
        if not hosted:
            self.store, common["MASTER_PORT"] = None, str(free_port())
        command = [sys.executable, *arguments]
        self.processes = [
            Process(command, {**common, "RANK": str(rank), "LOCAL_RANK": str(rank)}, cwd, forked)
            for rank in range(world_size)
        ]

    @property
    def output(self):
        return "\n".join(process.output for process in self.processes)

    def wait_for(self, text, timeout=240):
        def over():
            return text in self.output or not any(each.running for each in self.processes)

        with suppress(AssertionError):
            wait_until(over, seconds=timeout)
        assert text in self.output, f"no {text!r} in:\n{self.output}"

    def wait(self, timeout=240):
        deadline = time.monotonic() + timeout
        return [each.wait(max(deadline - time.monotonic(), 1)) for each in self.processes]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.__exit__()
        self.store = None


def run_ranks(arguments, world_size=2, *, env=None, cwd=None, timeout=240, check=True, forked=True):
    """Each rank's Outcome. With `check`, all must have ended with status 0."""
    with Ranks(arguments, world_size, env, cwd, forked=forked) as ranks:
        outcomes = ranks.wait(timeout)
        assert not check or not any(each.status for each in outcomes), ranks.output
    return outcomes


def run_python(arguments, *, env=None, cwd=None, timeout=240, check=True, with_store=False):
    """One process. `with_store` is for a script that starts its own ranks (ddp, ddp_spawn)."""
    store = store_on_loopback() if with_store else None
    env = {**(store_environment(store) if store else {}), **(env or {})}
    with Process([sys.executable, *arguments], env, cwd) as process:
        outcome = process.wait(timeout)
    assert not check or outcome.status == 0, outcome.output
    return outcome
