"""What the helper process runs. It ends when its rank does, and cleans up after it."""

import json
import os
import select
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from ...common.side_process import start_serving
from ..crashes.coroner import Coroner
from ..stalls.sentinel import Sentinel
from .sigterm_backstop import SigtermBackstop

_Result = TypeVar("_Result")
_TICK_SECONDS = 0.2


def watch(descriptor: int, death_bell: list[int], pid: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the side processes.
    rank = socket.socket(fileno=descriptor)
    sentinel, backstop = Sentinel(rank.send), SigtermBackstop(pid)
    coroner = Coroner(pid, death_bell)
    # The side process ends first, since it writes into the folders.
    with ExitStack() as folders, ExitStack() as side, suppress(ConnectionError):
        while _rank_has_spoken(rank, pid, sentinel, backstop, coroner):
            message, descriptors, _, _ = socket.recv_fds(rank, 1 << 16, 2)
            kind, fields = json.loads(message)
            if kind == "end":
                break
            if kind == "beat":
                sentinel.hear(**fields)
            elif kind == "sigterm":
                backstop.hear(descriptors, **fields)
            elif kind == "coroner":
                coroner.hear(descriptors, **fields)
            elif kind == "scratch":
                folders.callback(shutil.rmtree, fields["folder"], ignore_errors=True)
            elif kind == "side":
                side.close()
                side.callback(start_serving(*descriptors).kill)
            for each in descriptors:
                os.close(each)
            coroner.tick()
        else:
            was_to_end = backstop.was_sent or sentinel.has_found_it_frozen
            if death := coroner.examine(was_to_end, backstop.is_listening):
                from ..crashes.post_mortem import report_death

                report_death(death)


def in_folder(scratch: str, function: Callable[..., _Result], *arguments: object) -> _Result:
    """In the side process: have its temporary files go where the helper removes them."""
    tempfile.tempdir = scratch
    return function(*arguments)


def _rank_has_spoken(
    rank: socket.socket, pid: int, sentinel: Sentinel, backstop: SigtermBackstop, coroner: Coroner
) -> bool:
    """Wait for its next message. False once it is gone, and all that it said has been read."""
    sources = select.poll()  # The socket keeps its number, and `select` refuses one above 1,023.
    for source in (rank.fileno(), *coroner.death_bell):
        sources.register(source, select.POLLIN)
    while not sources.poll(1000 * _TICK_SECONDS):
        from ...common.processes import state_of  # A short run never pays for this import.

        if state_of(pid) == "dead":
            break
        for each in (backstop, sentinel, coroner):
            each.tick()
    return rank.fileno() in dict(sources.poll(0))  # It may have spoken just before it died.
