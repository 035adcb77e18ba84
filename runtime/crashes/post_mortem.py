"""In the helper process: says why its rank has died, to the log, the run folder and the ranks."""

import os
import pickle
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...analysis.hangs.lines import users_line
from ...analysis.hangs.report import stack_text
from ...common.formatting import byte_size
from ...common.guard import shielded
from ...common.log import warn
from ...formats.stall_report import TRAINING_THREAD, Frame, Stack
from ..run.finding import Finding
from ..stalls.stacks import read_dump
from .black_box import IS_OPEN, IS_STALLED, PAUSED_AFTER, STEPS_DONE, cells_of
from .coroner import Death, Papers
from .crash import Crash, CrashNotice

_FAULTS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_SENT_BY_SCHEDULERS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_FULL = 0.9
_YIELD_SECONDS = 0.3
_HELPERS_PART = 900_000
_OUT_OF_MEMORY = "Memory ran out: use fewer loader workers, look for a leak, or ask for more."
_ADVICE = {
    "SIGKILL": "Memory did not seem short: look for who killed it, in the scheduler's log and "
    "the kernel's.",
    "SIGABRT": "A library gave up, and its message is above this line in that rank's log.",
    "SIGBUS": "Look at the free space in /dev/shm, and at files that are mapped into memory.",
}
_NATIVE_FAULT = "Native code failed: check that the library's build fits torch and the driver."
_OWN_EXIT = "Look at that rank's own log, and for a call of os._exit or a library's exit()."


def report_death(death: Death) -> None:
    papers, notice = death.papers, CrashNotice(death.papers["notice"])
    if (crash := _as_crash(death)) and notice.claim(crash):
        finding = crash.as_finding(papers["world_size"])
        warn(f"{finding.message}\n{finding.details}")
        with shielded("storing the cause of a crash"):
            _deliver(finding, papers)


def _as_crash(death: Death) -> Crash | None:
    """None where the rank was meant to end, or has ended only because it waited in vain."""
    papers, cells = death.papers, cells_of(death.shared)
    dump = os.pread(death.last_stacks, 1 << 20, 0).decode(errors="replace")
    name = _signal_name(death.status, dump)
    is_full = death.memory is not None and death.memory[0] > _FULL * death.memory[1]
    is_oom = name in ("SIGKILL", None) and (death.oom_killer_ran or is_full)
    is_excused = name in ("SIGKILL", "SIGABRT", None) and (death.was_to_end or cells[IS_STALLED])
    if not cells[IS_OPEN] or death.status == 0 or name in _SENT_BY_SCHEDULERS:
        return None
    may_be_terminated = name is None and death.status is None and not death.hears_sigterm
    if (is_excused and not death.oom_killer_ran) or (may_be_terminated and not is_oom):
        return None
    if name == "SIGABRT" and papers["world_size"] > 1:
        time.sleep(_YIELD_SECONDS)  # NCCL and gloo also abort a rank whose peer has died.
    stacks = read_dump(dump)
    frames = stacks.get(0) or stacks.get(papers["training_thread"], ())
    cause, advice = f"killed by {name}", _ADVICE.get(name or "", _NATIVE_FAULT)
    if name is None and death.status is not None:
        cause, advice = f"exited with status {death.status}, without an exception", _OWN_EXIT
    elif name in ("SIGKILL", None):
        cause = cause if name else "killed, as by SIGKILL"
        advice = _OUT_OF_MEMORY if is_oom else _ADVICE["SIGKILL"]
        if death.memory:
            cause += f", at {byte_size(death.memory[0])} of its {byte_size(death.memory[1])} limit"
        cause += ", as the kernel's OOM killer ran" * death.oom_killer_ran
    elif line := users_line(frames):
        cause += f" ({os.path.basename(line.file)}:{line.line})"
    step = cells[STEPS_DONE] + (cells[STEPS_DONE] != cells[PAUSED_AFTER])
    return Crash(
        ranks=(papers["rank"],),
        host=papers["host"],
        place=f"at step {step}",
        train_step=step,
        cause=cause,
        advice=advice,
        stack=_text_of(frames, papers, is_training=frames == stacks.get(papers["training_thread"])),
        is_sudden=True,
    )


def _signal_name(status: int | None, dump: str) -> str | None:
    if status is None:
        return next((n for text, n in _FAULTS.items() if f"error: {text}" in dump), None)
    with suppress(ValueError):
        return signal.Signals(-status).name
    return None


def _text_of(frames: Sequence[Frame], papers: Papers, is_training: bool) -> str:
    thread = TRAINING_THREAD if is_training else "the thread that failed"
    return stack_text(Stack((papers["rank"],), thread, tuple(frames)), fold=True) if frames else ""


def _deliver(finding: Finding, papers: Papers) -> None:
    # These take a while to import, and the other ranks wait for the notice.
    from ...formats.progress import Alert, Progress
    from ...formats.stored import decode
    from ..progress.sink_worker import SinkWorker, finish
    from ..run.output import Output

    output = Output(papers["folder"], papers["run_id"], papers["rank"], _HELPERS_PART)
    if output.folder.exists(f"events/{papers['run_id']}"):  # Someone may have cleared it away.
        output.record(finding.to_event())
        output.flush()
    if papers["sinks"]:
        os.environ.update(papers["secrets"])
        last = Progress(run_id=papers["run_id"])
        with suppress(OSError):
            last = decode(output.folder.read_bytes("progress.json"), Progress, "progress.json")
        said = finding.message, finding.train_step, finding.ranks, None
        number = last.alerts[-1].number + 1 if last.alerts else 1
        alerts = (Alert("crash", *said, number),)  # The sinks have had the earlier ones.
        workers = [SinkWorker(sink) for sink in pickle.loads(bytes.fromhex(papers["sinks"]))]
        finish(workers, replace(last, state="failed", eta_seconds=None, alerts=alerts))
