"""The first death of a run: its record, its line, and the file in which ranks look for it."""

import os
import tempfile
from contextlib import suppress

import msgspec

from ...common.formatting import rank_list
from ..run.finding import Finding


class Crash(msgspec.Struct, kw_only=True):
    ranks: tuple[int, ...]  # More than one only where a whole host has gone.
    host: str
    place: str  # "at step 841"
    train_step: int
    cause: str
    advice: str
    stack: str = ""
    is_sudden: bool = False  # Its process could tell no one.
    also_failed: tuple[int, ...] = ()

    def as_finding(self, world_size: int) -> Finding:
        who = rank_list(self.ranks)
        clauses = [f"{who}, on {self.host} {self.place}: {self.cause}"]
        if self.also_failed:
            clauses.append(f"{rank_list(self.also_failed)} also failed, independently of it")
        if others := set(range(world_size)) - {*self.ranks, *self.also_failed}:
            clauses.append(f"the errors of {rank_list(others)} follow from it")
        return Finding(
            kind="crash",
            prefix="CRASH: ",
            headline=f"{who} crashed {self.place}: {self.cause}",
            evidence="; ".join(clauses),
            advice=self.advice,
            details="\n".join(filter(None, (self.stack, f"  Next: {self.advice}"))),
            train_step=self.train_step,
            ranks=self.ranks,
        )


class CrashNotice:
    """Only the first to die can make it. Ranks that share a disk need no store to agree so."""

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def of_run(cls, run_id: str, local_folder: str | None) -> "CrashNotice":
        if local_folder is None:
            return cls(os.path.join(tempfile.gettempdir(), f"stepwatch-crash-{run_id}.json"))
        return cls(os.path.join(local_folder, "events", run_id, "crash.json"))

    def claim(self, crash: Crash) -> bool:
        """False if another rank was first."""
        try:
            with open(self.path, "xb") as file:
                file.write(msgspec.json.encode(crash))
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def read(self) -> Crash | None:
        with suppress(OSError, msgspec.DecodeError), open(self.path, "rb") as file:
            return msgspec.json.decode(file.read(), type=Crash)
        return None
