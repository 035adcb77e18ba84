"""A small process beside a rank, which speaks up when a call holds that rank's GIL.

It is run as a script without site-packages, and imports nothing of ours. Each line on stdin is a
heartbeat: `limit thread_id description`. Like the watchdog it counts only time in which the rank
could run, so stopping and continuing a job raises nothing.
"""

import os
import select
import signal
import sys
import time

_TICK = 0.2
_LEAST_SILENCE = 1.5


def main(arguments: list[str]) -> None:
    parent, dump, dump_signal, training_thread, rank = map(int, arguments[:5])
    kill_after, evidence_path = float(arguments[5]), arguments[6]
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    limit, thread, description = float("inf"), parent, ""
    silence, alerted_at = 0.0, None
    while os.getppid() == parent:
        began = time.monotonic()
        if select.select([0], [], [], _TICK)[0]:
            beats = os.read(0, 1 << 16).decode(errors="replace").splitlines()
            if not beats:
                return
            limit_text, thread_text, description = beats[-1].split(" ", 2)
            limit, thread = max(float(limit_text), _LEAST_SILENCE), int(thread_text)
            silence, alerted_at = 0.0, None
        elif not is_stopped(parent):
            silence += min(time.monotonic() - began, 2 * _TICK)
        if alerted_at is None and silence > limit:
            alerted_at = silence
            alert = f"STALL on rank {rank}: {silence:.1f} s in a call that holds the GIL"
            alert += f", last heard {description}"
            os.write(1, f"{alert}\n".encode())
            evidence = f"{alert}\n{stacks(thread, dump, dump_signal, training_thread)}"
            say(evidence)
            keep(evidence, evidence_path)
        if alerted_at is not None and silence - alerted_at >= kill_after:
            say(f"ending rank {rank} with SIGKILL, as on_stall='abort' asks\n")
            os.kill(parent, signal.SIGKILL)
            return


def is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] in b"Tt"
    except (OSError, IndexError):
        return True


def stacks(thread: int, dump: int, dump_signal: int, training_thread: int) -> str:
    """The signal goes to the watchdog's thread, so that it interrupts no call of the job's."""
    os.ftruncate(dump, 0)
    os.kill(thread, dump_signal)
    text = b""
    for _ in range(20):
        time.sleep(0.05)
        before, text = text, os.pread(dump, 1 << 20, 0)
        if text and text == before:
            break
    ours = os.path.join(os.path.dirname(os.path.dirname(__file__)), "background.py")
    threads = [each for each in text.decode(errors="replace").split("\n\n") if ours not in each]
    threads.sort(key=lambda each: f"{training_thread:x}" not in each.partition("\n")[0])
    return "".join(f"  {line}\n" for each in threads for line in each.splitlines())


def say(text: str) -> None:
    try:
        os.write(2, f"stepwatch: {text}".encode())
    except OSError:
        return


def keep(evidence: str, path: str) -> None:
    try:
        if path:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(f"{path}.partial", "w", encoding="utf-8") as file:
                file.write(evidence)
            os.replace(f"{path}.partial", path)
    except OSError as error:
        say(f"writing {path} failed ({error})\n")


if __name__ == "__main__":
    main(sys.argv[1:])
