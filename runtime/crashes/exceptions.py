"""The exception that has ended a run: whether it is this rank's own failure, and what it says."""

import os
import re
import sys
import traceback

from ...analysis.hangs.lines import users_line
from ...common.secrets import without_credentials
from ...formats.stall_report import Frame

_LONGEST_MESSAGE = 300
_DELIBERATE = ("KeyboardInterrupt", "GeneratorExit", "SIGTERMException", "TrialPruned")
_TRANSPORT = re.compile(r"gloo|NCCL|XCCL|c10d|TCPStore|Dist\w*Error|monitoredBarrier", re.I)
_LOST_PEER = re.compile(
    r"connection (was likely )?(closed|reset|refused)|broken pipe|timed? ?out|read error|socket"
    r"|remote ?(process|error)|was aborted|failed to (recv|pass)",
    re.IGNORECASE,
)
_FROM_A_WORKER = re.compile(r"Caught \w+ in (DataLoader worker|replica|pin memory)")
_PIPELINING = re.compile(r"torch.distributed.pipelining.")
_QUOTED_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n)*', re.MULTILINE)


def exception_of(thread: int) -> BaseException | None:
    """The one that this thread is handling, or else the last that no one handled."""
    current = sys._current_exceptions().get(thread)
    handled = current[1] if isinstance(current, tuple) else current  # Before Python 3.12.
    return handled or getattr(sys, "last_value", None)


def is_deliberate(error: BaseException) -> bool:
    is_clean_exit = isinstance(error, SystemExit) and not error.code
    return is_clean_exit or any(type(each).__name__ in _DELIBERATE for each in _chain(error))


def follows_from_another_rank(error: BaseException) -> bool:
    texts = (_text(each) for each in _chain(error) if isinstance(each, RuntimeError))
    return any(_TRANSPORT.search(text) and _LOST_PEER.search(text) for text in texts)


def describe(error: BaseException) -> str:
    """KeyError: 'label' (dataset.py:57)"""
    stack = _stack(error)
    for cause in _chain(error)[1:]:
        if not _only_passes_on(error, cause):
            break
        error, stack = cause, stack + _stack(cause)
    text = _text(error)
    # torch raises a worker's exception again, with the worker's traceback as its message.
    if _FROM_A_WORKER.search(text) and (quoted := list(_QUOTED_FRAME.finditer(text))):
        stack += [Frame(each[1], int(each[2]), each[3]) for each in quoted]
        text = text[quoted[-1].end() :]
    text = without_credentials(text.strip().partition("\n")[0]).removesuffix(":")
    text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
    line = users_line(stack)
    return text + (f" ({os.path.basename(line.file)}:{line.line})" if line else "")


def _only_passes_on(error: BaseException, cause: BaseException) -> bool:
    """Whether a library has wrapped the job's own failure, as a pipeline's stage does with all."""
    raised_at = _stack(error)[-1:]
    if cause is not error.__cause__ or not raised_at or users_line(raised_at):
        return False
    return bool(_PIPELINING.search(raised_at[0].file) or users_line(_stack(cause)))


def _stack(error: BaseException) -> list[Frame]:
    return [
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]


def _text(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).lstrip()}"


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
