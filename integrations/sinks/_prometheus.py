"""Prometheus: a file for node_exporter's textfile collector, or a collector for a registry."""

import importlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from ...formats.progress import Progress, State
from ._client import require_client

if TYPE_CHECKING:
    from prometheus_client import Metric

_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_OWN_LABELS = ("state", "phase", "run_id", "stage")
_Samples = list[tuple[dict[str, str], float | None]]


class PrometheusSink:
    """Rewrites the `*.prom` file `path`. Without a path, register it: `REGISTRY.register(sink)`.

    Every series carries `labels`. The label `run` is by default the file's name, because
    node_exporter refuses one series from two files.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, labels: Mapping[str, str] | None = None
    ) -> None:
        require_client("prometheus_client", "prometheus")
        if path is not None and not (
            isinstance(path, str | os.PathLike) and Path(path).suffix == ".prom"
        ):
            raise ValueError(f"path must be a file name that ends in .prom or None, not {path!r}")
        self._path = None if path is None else Path(path).absolute()
        self._labels = {"run": self._path.stem} if self._path else {}
        self._labels.update(_checked(labels))
        self._newest: tuple[Progress, float] | None = None

    def open(self) -> None:
        importlib.import_module("prometheus_client")

    def __call__(self, progress: Progress) -> None:
        from prometheus_client import CollectorRegistry, write_to_textfile

        self._newest = (progress, time.time())
        if self._path:
            registry = CollectorRegistry()
            registry.register(self)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_to_textfile(str(self._path), registry)

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import Metric

        for name, meaning, samples in _gauges(*self._newest) if self._newest else ():
            gauge = Metric(f"stepwatch_{name}", meaning, "gauge")
            for labels, value in samples:
                if value is not None:
                    gauge.add_sample(gauge.name, {**self._labels, **labels}, value)
            if gauge.samples:
                yield gauge

    def __repr__(self) -> str:
        return f"PrometheusSink({str(self._path)!r})" if self._path else "PrometheusSink()"


def _checked(labels: Mapping[str, str] | None) -> dict[str, str]:
    if labels is not None and not isinstance(labels, Mapping):
        raise TypeError(f"labels must be a mapping of names to strings or None, not {labels!r}")
    for name in labels or {}:
        if not (isinstance(name, str) and _LABEL_NAME.fullmatch(name)) or name in _OWN_LABELS:
            raise ValueError(
                "a label's name must be letters, digits and _, start with no digit or __, "
                f"and be none of {', '.join(_OWN_LABELS)}, not {name!r}"
            )
    return {name: str(value) for name, value in (labels or {}).items()}


def _gauges(progress: Progress, updated: float) -> Iterator[tuple[str, str, _Samples]]:
    share = None if progress.percent is None else progress.percent / 100
    plain = [
        ("progress_ratio", "Share of the run that is done.", share),
        ("eta_seconds", "Estimated time to the end of the run.", progress.eta_seconds),
        ("train_step", "Training steps done.", progress.train_step),
        ("train_steps", "Training steps in the whole run.", progress.train_steps),
        ("epoch", "The current epoch.", progress.epoch),
        ("step_seconds", "Rolling mean time of a step.", progress.step_seconds),
        ("last_step_seconds", "Time that the last step took.", progress.last_step_seconds),
        ("last_step_timestamp_seconds", "When the last step ended.", progress.last_step_time),
        ("update_timestamp_seconds", "When the job last reported.", updated),
        ("samples_per_second", "Samples a second, in the whole job.", progress.samples_per_second),
        ("tokens_per_second", "Tokens a second, in the whole job.", progress.tokens_per_second),
    ]
    if job := progress.goodput:
        plain += [
            ("goodput_ratio", "Kept work as a share of the job's wall time.", job.share),
            ("attempts", "Attempts of the job, with this one.", job.attempts),
            (
                "suggested_checkpoint_interval_seconds",
                "The time between checkpoints that would lose least.",
                job.checkpoint_every_seconds,
            ),
        ]
        parts: _Samples = [({"phase": name}, spent) for name, spent in job.seconds.items()]
        yield "job_seconds", "The job's wall time over all attempts, by what it went to.", parts
    for name, meaning, value in plain:
        yield name, meaning, [({}, value)]
    phases: _Samples = [({"phase": name}, mean) for name, mean in progress.phase_seconds.items()]
    yield "phase_seconds", "Mean time of a step's phases.", phases
    states: _Samples = [({"state": name}, name == progress.state) for name in get_args(State)]
    yield "state", "1 for the run's state, 0 for the others.", states
    identity = {"run_id": progress.run_id, "stage": progress.stage}
    yield "run_info", "The run's id and stage.", [(identity, 1)]
