"""Stalls as a reader counts them: one for each time the job stood still, whoever reported it."""

import posixpath
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from ...common.errors import InputError
from ...formats.events import FindingEvent, PaceEvent
from ...formats.job import STALLS
from ...formats.stall_report import StallReport
from ..load.earlier_stalls import read_earlier_stalls
from ..load.run_record import RunRecord, read_file

# Hosts' wall clocks differ a little, so stalls that overlap by less than this stay apart.
_SLACK_SECONDS = 0.5


@dataclass
class Episode:
    began: float
    until: float  # the last time it was known to go on
    train_step: int | None
    finding: FindingEvent  # the verdict on it, or else its first alert
    recovered: bool = False
    report: StallReport | None = None
    attempt: int | None = None  # its number from 1, if that is an earlier attempt of the job

    @property
    def anchor(self) -> str:
        return f"stall-{self.attempt or 0}-{self.began * 1000:.0f}"

    @property
    def seconds(self) -> float:
        return self.until - self.began


def stall_episodes(record: RunRecord) -> list[Episode]:
    episodes: list[Episode] = []
    reported = record.of_kind("stall", "recovered")
    for event in sorted(reported, key=lambda each: each.time - (each.seconds or 0)):
        began = event.time - (event.seconds or 0)
        if not episodes or began > episodes[-1].until - _SLACK_SECONDS * episodes[-1].recovered:
            episodes.append(Episode(began, event.time, event.train_step, event))
        episode = episodes[-1]
        episode.until = max(episode.until, event.time)
        episode.recovered |= event.kind == "recovered"
    for event in record.of_kind("culprit"):
        _around(episodes, event).finding = event
    for report in record.stall_reports:
        verdict = FindingEvent(
            kind="culprit", time=report.time, train_step=report.train_step, message=report.message
        )
        episode = _around(episodes, verdict)
        episode.report = report
        if episode.finding.message != report.message:  # Its event is in a log that is not here.
            episode.finding = verdict
    _settle_open_ends(episodes, record)
    _add_report_of_longest(episodes, record)
    return episodes


def earlier_episodes(record: RunRecord) -> list[Episode]:
    """The stalls of the job's earlier attempts, as far as their files are at hand."""
    found = []
    for number, attempt, files in read_earlier_stalls(record):
        for episode in stall_episodes(files):
            episode.attempt = number
            if not episode.recovered:
                episode.until = max(episode.until, attempt.ended)
            found.append(episode)
    return found


def stall_totals(record: RunRecord, episodes: list[Episode]) -> tuple[int, float]:
    """How often and how long the job stalled, also in attempts whose files are out of reach."""
    counts = Counter(episode.attempt for episode in episodes)
    seconds = sum(episode.seconds for episode in episodes)
    if job := record.job:
        counts |= Counter({number: each.stalls for number, each in enumerate(job.attempts[:-1], 1)})
        seconds = max(seconds, job.goodput.seconds.get(STALLS, 0))
    return counts.total(), seconds


def _add_report_of_longest(episodes: list[Episode], record: RunRecord) -> None:
    """Only the newest reports have been read, and the finding is about the longest stall."""
    over = (episode for episode in episodes if episode.recovered)
    longest = max(over, key=lambda episode: episode.seconds, default=None)
    if longest and longest.report is None and (file := longest.finding.report):
        with suppress(OSError, InputError):
            name = f"stalls/{posixpath.basename(file)}"
            longest.report = read_file(record.folder, name, StallReport)


def _around(episodes: list[Episode], verdict: FindingEvent) -> Episode:
    """The stall that a verdict is about. A kill can leave a verdict without the stall's alert."""
    found = next((each for each in reversed(episodes) if each.began <= verdict.time), None)
    if found is None:
        found = Episode(verdict.time, verdict.time, verdict.train_step, verdict)
        episodes.insert(0, found)
    return found


def _settle_open_ends(episodes: list[Episode], record: RunRecord) -> None:
    """With no RECOVERED line, a stall is over if steps came after it, or else lasted to the end."""
    if not episodes:
        return
    for earlier in episodes[:-1]:
        earlier.recovered = True
    last, end = episodes[-1], record.end
    # The steps before the stall, and the culprit's own, can be logged after its alert.
    for pace in record.of_type(PaceEvent)[-1:]:
        last.recovered |= pace.train_step > (last.train_step or 0) + 1 and pace.time > last.until
    last.recovered |= end is not None and end.state == "finished"
    if not last.recovered:
        last.until = max(last.until, end.time if end else record.stamp.time if record.stamp else 0)
