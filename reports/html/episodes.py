"""Stalls as a reader counts them: one for each time the job stood still, whoever reported it."""

from __future__ import annotations

from dataclasses import dataclass

from ...formats.stall_report import StallReport
from ..load.run_record import RunRecord

# Hosts' wall clocks differ a little.
_SLACK_SECONDS = 0.5


@dataclass
class Episode:
    began: float
    until: float  # the last time it was known to go on
    train_step: int | None
    message: str
    recovered: bool = False
    culprit_message: str = ""
    report: StallReport | None = None

    @property
    def seconds(self) -> float:
        return self.until - self.began


def stall_episodes(record: RunRecord) -> list[Episode]:
    episodes: list[Episode] = []
    reported = record.of_kind("stall", "recovered")
    for event in sorted(reported, key=lambda each: each.time - (each.seconds or 0)):
        began = event.time - (event.seconds or 0)
        if not episodes or began > episodes[-1].until - _SLACK_SECONDS * episodes[-1].recovered:
            episodes.append(Episode(began, event.time, event.train_step, event.message))
        episode = episodes[-1]
        episode.until = max(episode.until, event.time)
        episode.recovered |= event.kind == "recovered"
    for event in record.of_kind("culprit"):
        _around(episodes, event.time, event.train_step).culprit_message = event.message
    for report in record.stall_reports:
        episode = _around(episodes, report.time, report.train_step)
        episode.report, episode.culprit_message = report, report.message
    _settle_open_ends(episodes, record)
    return episodes


def _around(episodes: list[Episode], time: float, train_step: int | None) -> Episode:
    """The stall that was going on at `time`. A kill can leave a verdict without its first alert."""
    found = next((each for each in reversed(episodes) if each.began <= time), None)
    if found is None:
        found = Episode(time, time, train_step, "")
        episodes.insert(0, found)
    return found


def _settle_open_ends(episodes: list[Episode], record: RunRecord) -> None:
    """With no RECOVERED line, a stall is over if steps came after it, or else lasted to the end."""
    if not episodes:
        return
    for earlier in episodes[:-1]:
        earlier.recovered = True
    last, pace, end = episodes[-1], record.last("pace"), record.last("end")
    # The steps before the stall, and the culprit's own, can be logged after its alert.
    stepped_on = pace and (pace.train_step or 0) > (last.train_step or 0) + 1
    if (pace and stepped_on and pace.time > last.until) or (end and end.state == "finished"):
        last.recovered = True
    if not last.recovered:
        last.until = max(last.until, end.time if end else record.stamp.time if record.stamp else 0)
