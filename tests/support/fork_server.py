"""Starts `python ARGUMENTS` as a fork of a process that has imported torch, which saves seconds.

The child is an ordinary process otherwise: it has its own session, and runs to Python's exit.
"""

import atexit
import functools
import json
import os
import runpy
import subprocess
import sys
import threading
import time

_asking = threading.Lock()


class ForkedPython:
    """The part of Popen that tests use. `arguments` are a script, or begin with -m or -c."""

    def __init__(self, arguments, env, cwd, log):
        self._status = None
        self.pid = _ask(arguments=arguments, env=env, cwd=os.path.abspath(cwd or "."), log=log)

    def poll(self):
        if self._status is None:
            self._status = _ask(pid=self.pid)
        return self._status

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("python", timeout)
            time.sleep(0.02)
        return self._status


@functools.cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.kill)
    return server


def _ask(**request):
    with _asking:
        print(json.dumps(request), file=_server().stdin, flush=True)
        return json.loads(_server().stdout.readline())


def _serve():
    """Returns only in a child, with what that is to run."""
    import torch._dynamo  # noqa: F401  (every optimizer imports it)

    for line in sys.stdin:
        request = json.loads(line)
        if "pid" in request:
            ended, status = os.waitpid(request["pid"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if ended else None
        elif not (reply := os.fork()):
            os.setsid()
            return request
        else:
            while os.getsid(reply) != reply:  # Only then can a signal to its group reach it.
                time.sleep(0.001)
        print(json.dumps(reply), flush=True)
    sys.exit()


def _become(arguments, env, cwd, log):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.modules["torch"].seed()
    first, *rest = arguments
    is_script = first not in ("-m", "-c")
    home = os.path.dirname(os.path.abspath(first)) if is_script else cwd
    sys.path[:1] = [home, *env["PYTHONPATH"].split(os.pathsep)]
    sys.argv = arguments if is_script else rest
    if is_script:
        runpy.run_path(first, run_name="__main__")
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        exec(compile(rest[0], "<string>", "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    _become(**_serve())
