"""The verdict: what the run and its profile showed, with what matters most first."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ...common.formatting import duration, micros, rank_list
from ...formats.analysis import Window
from ...formats.events import FindingEvent, FindingKind, Loss
from ...formats.job import REDONE, RESTARTS, STALLS, Attempt
from ...formats.progress import Goodput
from ...runtime.progress.goodput import checkpoint_advice
from ..load.job_health import Condition
from ..load.run_record import RunRecord
from .episodes import Episode
from .overview import last_step, wall_seconds
from .window_view import label

Level = Literal["critical", "warning", "note", "good"]
_LEVELS: tuple[Level, ...] = ("critical", "warning", "good", "note")
_MOST_ENDINGS = 3
_LEAST_RESTART_COST = 0.05
_MOST_ALERTS = 5
_CRASH = "Crash"
_HOLDING_UP: tuple[FindingKind, ...] = ("straggler", "imbalance", "pauses")
# Each kind's label, and its headline where the event has none.
_ALERTS: dict[Any, tuple[str, str]] = {
    "straggler": ("Straggler", "Rank {rank} is slower than the others{phase}"),
    "imbalance": ("Imbalance", "The ranks have unequal work"),
    "pauses": ("Pauses", "Training keeps pausing"),
    "slowdown": ("Slowdown", "The whole job slowed down{phase}"),
    "memory": ("Memory", "Rank {rank}'s memory grows steadily"),
    "data_bound": ("Input pipeline", "The job mostly waits for data"),
}


@dataclass
class Card:
    """One finding as the page shows it."""

    level: Level
    source: str
    headline: str
    evidence: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    cost: float = 0.0  # as a share of the time; it orders findings of one level
    saving: str = ""
    stall: Episode | None = None  # the one whose stacks it links to


def findings(
    record: RunRecord | None,
    outcome: Condition | None,
    episodes: list[Episode],
    windows: list[Window],
) -> list[Card]:
    """Never empty. `windows` has the most telling one first."""
    seen = record.of_kind(*_HOLDING_UP) if record else []
    found = [_of_window(window, seen) for window in windows[:1]]
    if record and outcome:
        found[:0] = _of_run(record, outcome, [each for each in episodes if not each.attempt])
        if record.job and record.attempts[1:]:
            found.append(_of_job(record.attempts, record.job.goodput, episodes))
        if all(each.level in ("good", "note") for each in found):
            found.insert(0, _uneventful(record, outcome))
    if not found:
        found.append(Card("note", "Run", "This run has no step times and no analysed profile"))
    found.sort(key=lambda each: (each.source != _CRASH, _LEVELS.index(each.level), -each.cost))
    if record and record.end and record.end.losses:
        found.append(_of_losses(record.end.losses))
    return found


def _of_losses(losses: list[Loss]) -> Card:
    shares = [f"{loss.cause} {loss.share:.0%}" for loss in losses[:3]]
    rows = [
        f"{loss.cause}: {duration(loss.seconds)}, {loss.share:.0%} of the training time"
        for loss in losses
    ]
    return Card("note", "Whole run", f"Largest losses: {', '.join(shares)}", _sentences(*rows))


def _of_window(window: Window, seen_in_steps: list[FindingEvent]) -> Card:
    verdict, source = window.verdict, f"Profile of {label(window)}"
    if verdict.kind == "healthy" and seen_in_steps:
        return Card("note", source, "These few steps do not show what the run's other steps do")
    levels: dict[str, Level] = {"healthy": "good", "unknown": "note"}
    saving = ""
    if verdict.saving_us_per_step:
        share = "" if verdict.saving_pct is None else f" ({verdict.saving_pct:.0f}%)"
        saved = f"{micros(verdict.saving_us_per_step)} a {'step' if window.steps else 'trace'}"
        saving = f"Mending it saves at most {saved}{share}."
    return Card(
        levels.get(verdict.kind, "warning"),
        source,
        _capitalised(verdict.headline).removesuffix("."),
        _sentences(*verdict.evidence),
        _sentences(*verdict.advice),
        (verdict.saving_pct or 0) / 100,
        saving,
    )


def _of_run(record: RunRecord, outcome: Condition, episodes: list[Episode]) -> list[Card]:
    found = []
    over = [episode for episode in episodes if episode.recovered]
    if crashes := record.of_kind("crash"):
        found.append(_of_crash(crashes))
    if len(over) < len(episodes):
        found.append(_stuck(episodes[-1], outcome))
    elif not crashes and (ending := _bad_ending(record, outcome)):
        found.append(ending)
    if over:
        found.append(_recovered(over, wall_seconds(record)))
    newest = {
        (event.kind, event.headline if event.kind in _HOLDING_UP[1:] else event.culprit): event
        for event in record.of_kind(*_ALERTS)
    }
    alerts = sorted(map(_of_alert, newest.values()), key=lambda each: -each.cost)
    return found + alerts[:_MOST_ALERTS]


def _of_job(attempts: list[Attempt], goodput: Goodput, episodes: list[Episode]) -> Card:
    """What the earlier attempts add. A job that was only requeued, at little cost, gets a note."""
    earlier = attempts[:-1]
    stalled = [episode for episode in episodes if episode.attempt]
    stalls = max(sum(attempt.stalls for attempt in earlier), len(stalled))
    lost = sum(goodput.seconds.get(part, 0) for part in (RESTARTS, REDONE))
    lost += sum(attempt.seconds.get(STALLS, 0) for attempt in earlier)
    cost = lost / (goodput.wall_seconds or 1)
    went_wrong = stalls or any(each.ending not in ("interrupted", "retried") for each in earlier)
    endings = [
        f"attempt {number} ended at step {each.last_step:,}: {each.ending}"
        + (f" ({each.cause})" if each.cause else "")
        for number, each in enumerate(earlier, 1)
    ]
    counted = f"{stalls:,} stall{'s' * (stalls > 1)} came before this attempt" if stalls else ""
    return Card(
        "warning" if went_wrong or cost >= _LEAST_RESTART_COST else "note",
        "Job",
        f"The job took {len(attempts):,} attempts, and its goodput is {goodput.share:.0%}",
        _sentences(counted, *endings[-_MOST_ENDINGS:]),
        _sentences(checkpoint_advice(goodput) or ""),
        cost,
        stall=max(stalled, key=lambda each: (not each.recovered, each.until), default=None),
    )


def _of_crash(crashes: list[FindingEvent]) -> Card:
    """Ranks' deaths follow from the first."""
    event = crashes[0]
    headline = _capitalised(event.headline or "A rank crashed").removesuffix(".")
    evidence = _sentences(event.evidence or event.message)
    return Card("critical", _CRASH, headline, evidence, _sentences(event.advice))


def _bad_ending(record: RunRecord, outcome: Condition) -> Card | None:
    where = _at(last_step(record))
    if outcome == "failed":
        advice = "The job's own log has the exception or signal that ended it."
        return Card("critical", "Run", f"The run failed{where}", advice=[advice])
    if outcome == "interrupted":
        signal = record.attempts[-1].signal if record.attempts else None
        why = f"{signal or 'A signal or the scheduler'} ended it before its last step."
        return Card("warning", "Run", f"The run was interrupted{where}", [why], cost=1.0)
    if outcome not in ("dead", "silent", "frozen"):
        return None
    if outcome == "dead":
        headline, why = f"The job was killed{where}", "It stopped without recording an end."
        advice = "Ask the scheduler why: out of memory, a time limit, pre-emption or a lost node."
    else:
        headline, why = f"The job went silent{where}", "It has stopped writing its heartbeat."
        advice = "It is dead, stopped, held by a call that keeps the GIL, or cut off from its disk."
    phase = [f"Its last heartbeat came in {record.progress.phase}."] if record.progress else []
    return Card("critical", "Run", headline, [why, *phase], [advice])


def _stuck(episode: Episode, outcome: Condition) -> Card:
    lasted = duration(episode.seconds)
    if outcome in ("running", "stalled", "frozen"):
        return _of_stall("critical", f"{_blamed(episode, ongoing=True)} for {lasted}", episode)
    finding = _of_stall("critical", f"{_blamed(episode)}, and it never recovered", episode)
    finding.evidence.append(f"The job ended at least {lasted} into the stall.")
    return finding


def _recovered(episodes: list[Episode], wall: float | None) -> Card:
    longest = max(episodes, key=lambda episode: episode.seconds)
    lost = sum(episode.seconds for episode in episodes)
    finding = _of_stall("warning", f"{_blamed(longest)} for {duration(longest.seconds)}", longest)
    finding.cost = min(lost / wall, 1) if wall else 0
    what = "It recovered, and" if len(episodes) == 1 else f"The run's {len(episodes):,} stalls"
    share = f", {finding.cost:.1%} of the run" if wall else ""
    finding.evidence.append(f"{what} cost {duration(lost)}{share}.")
    return finding


def _blamed(episode: Episode, ongoing: bool = False) -> str:
    culprits = episode.report.culprits if episode.report else ()
    cause = episode.report.cause if episode.report else None
    verb = ("have stalled" if culprits[1:] else "has stalled") if ongoing else "stalled"
    who = f"{_capitalised(rank_list(culprits))} {verb} the job" if culprits else f"The job {verb}"
    if cause == "device":
        who = f"The device{'s' * bool(culprits[1:])} of {rank_list(culprits)} {verb} the job"
    elif cause == "link":
        who = f"A link between two ranks {verb} the job"
    return who + _at(episode.train_step)


def _of_stall(level: Level, headline: str, episode: Episode) -> Card:
    event = episode.finding
    evidence = _sentences(event.headline, event.evidence) or _sentences(event.message)
    advice = _sentences(event.advice or (episode.report.advice if episode.report else ""))
    return Card(level, "Stall", headline, evidence, advice, stall=episode)


def _of_alert(event: FindingEvent) -> Card:
    """An event of version 0.1.0 has only its message, which is shown whole."""
    source, general = _ALERTS[event.kind]
    general = general.format(rank=event.culprit, phase=f" in {event.phase}" if event.phase else "")
    seen = event.evidence if event.headline else event.message
    evidence = _sentences(seen, f"found{_at(event.train_step)}")
    headline = _capitalised(event.headline or general).removesuffix(".")
    advice = _sentences(event.advice)
    return Card("warning", source, headline, evidence, advice, event.cost_share or 0)


def _uneventful(record: RunRecord, outcome: Condition) -> Card:
    wall = wall_seconds(record)
    what = f"Attempt {len(record.attempts):,}" if record.attempts[1:] else "The run"
    if outcome == "finished":
        headline = f"{what} finished" + ("" if wall is None else f" in {duration(wall)}")
    else:
        headline = f"{what} is still going{_at(last_step(record))}"
    return Card("good", "Run", f"{headline}, with no stall, straggler or slowdown reported")


def _at(step: int | None) -> str:
    return "" if step is None else f" at step {step:,}"


def _capitalised(text: str) -> str:
    """A first word such as all_reduce or train.py is a name, and keeps its case."""
    return text[0].upper() + text[1:] if text.partition(" ")[0].rstrip(",:").isalpha() else text


def _sentences(*texts: str) -> list[str]:
    ended = (text if text.endswith((".", "?", "!")) else f"{text}." for text in texts if text)
    return list(map(_capitalised, ended))
