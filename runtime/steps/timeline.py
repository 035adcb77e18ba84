"""Turns a stream of marks (what began, and when) into training steps and other spans."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .phases import BACKWARD, DATA, FIRST_FETCH, FORWARD, OTHER, SETUP, STEP_PHASES

WAIT_BEGINS = "<wait>"
WAIT_ENDS = "</wait>"


@dataclass(frozen=True, eq=False)
class Section:
    """A phase that has all the time until it ends, or until training goes on inside it.

    The phases that are marked meanwhile only decide which one follows it.
    """

    name: str
    seconds: float | None = None
    status: Callable[[], str] | None = None
    """Says, from any thread, how far it is. A change of that text is a sign of life."""


class SectionEnd(NamedTuple):
    section: Section


Label = str | int | Section | SectionEnd
Mark = tuple[Label, float]
"""A phase that begins, one of the signs above, or the number of steps that have ended."""

MOST_PHASES = 256  # A job may put the step's number into its sections' names.
_INDEX = {phase: index for index, phase in enumerate(STEP_PHASES)}
_FORWARD, _OTHER = _INDEX[FORWARD], _INDEX[OTHER]
_NO_WAITING = (0.0,) * len(STEP_PHASES)
_USUAL_OF_LAST = 51
_TURNS_KEPT = 4096


class Step(NamedTuple):
    """One training batch, or `batches` of them that the framework ran as one."""

    number: int
    batches: int
    ended: float
    seconds: float
    phases: tuple[float, ...]
    """Seconds in each of STEP_PHASES. They add up to `seconds`."""
    waited: tuple[float, ...]
    """The part of each that is known to have been waiting for other ranks."""
    is_estimate: bool = False
    """The waits of this step were not timed, and `waited` follows from the steps before it."""
    idle: float | None = None
    """On a GPU: the rank's own seconds in which the host, and not the device, set the pace."""


class Span(NamedTuple):
    """One stay in a phase that is no part of a step, after `step` steps had ended."""

    phase: str
    step: int
    started: float
    seconds: float
    is_section: bool = False


class Timeline:
    """A step is all the time in STEP_PHASES since the end of the step before it."""

    def __init__(self, started: float) -> None:
        self.phase = SETUP
        self.since = started
        self.steps_done = 0
        self.has_waited = False
        self.infers_forward = False
        """A step with no forward mark had its forward pass in OTHER, before a backward pass."""
        self.steps: list[Step] = []
        self.spans: list[Span] = []
        self.stays: defaultdict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=_USUAL_OF_LAST)
        )
        self.turns = deque([(SETUP, started, 0)], maxlen=_TURNS_KEPT)
        """Phase, time and step as a step ("") or any other phase began."""
        self._counted_until = started
        self.sections: list[Section] = []
        self._after_sections = SETUP
        self._open_waits, self._waiting_since = 0, started
        self._seconds = list(_NO_WAITING)
        self._waited: list[float] | None = None
        self._step_has_begun = True
        self._has_forward_mark = False
        self._before_backward: tuple[float, float] | None = None  # OTHER's seconds and waiting

    @property
    def step(self) -> int:
        """The step in progress, from 1. Hooks that follow a step's end still carry its number."""
        phase = self._after_sections if self.sections else self.phase
        begun = self._step_has_begun or phase != OTHER
        return self.steps_done + (phase in STEP_PHASES and begun)

    @property
    def unfinished_seconds(self) -> float:
        """The time in the step that has not ended, up to the last mark."""
        return sum(self._seconds)

    def twin(self) -> "Timeline":
        """One that stands where this one does, to read the same marks by another clock."""
        shared = {id(section): section for section in self.sections}
        return copy.deepcopy(self, shared)

    def read(self, marks: Iterable[Mark], keep_stays: bool = True) -> None:
        # This loop shares the interpreter with training, hence the local names.
        phase, since, counted = self.phase, self.since, self._counted_until
        seconds, stays, index_of = self._seconds, self.stays, _INDEX.get
        index, begun, sections = index_of(phase), self._step_has_begun, self.sections
        ends_forward = BACKWARD if self.infers_forward else None
        for label, now in marks:
            if label is WAIT_BEGINS:
                if not self._open_waits:
                    self._waiting_since = now
                self._open_waits += 1
                continue
            if self._open_waits:  # An end closes the innermost wait, and any other mark all.
                self._open_waits = self._open_waits - 1 if label is WAIT_ENDS else 0
                if not self._open_waits and index is not None:
                    self._waited = self._waited or list(_NO_WAITING)
                    self._waited[index] += now - self._waiting_since
            if label is WAIT_ENDS:
                continue
            if index is not None:
                seconds[index] += now - counted
            counted = now
            if isinstance(label, int):
                self._end_step(label, now)
                begun = False
                if index is not None:
                    self.turns.append(("", now, self.steps_done + 1))
                if not sections:
                    continue
            was_section = bool(sections)
            if was_section or not isinstance(label, str):
                following = self._follow_sections(label, phase)
                if following is None:
                    continue
                label = following
            if keep_stays and (len(stays) < MOST_PHASES or phase in stays):
                stays[phase].append(now - since)
            if index is None:
                self.spans.append(Span(phase, self.steps_done, since, now - since, was_section))
            if label is FORWARD:
                self._has_forward_mark = True
            elif label is ends_forward:
                self._before_backward = seconds[_OTHER], (self._waited or _NO_WAITING)[_OTHER]
            if not begun and label in (DATA, FORWARD):
                begun = True
            was_index, phase, since, index = index, label, now, index_of(label)
            if index is None:
                self.turns.append((label, now, self.steps_done))
            elif was_index is None:
                self.turns.append(("", now, self.steps_done + 1))
        self.phase, self.since, self._counted_until = phase, since, counted
        self._step_has_begun = begun

    def _follow_sections(self, label: Label, phase: str) -> str | None:
        """The phase that begins with this mark, or None if the present one goes on."""
        sections = self.sections
        if isinstance(label, Section):
            self._after_sections = self._after_sections if sections else phase
            sections.append(label)
        elif isinstance(label, SectionEnd):
            if label.section not in sections:
                return None
            del sections[sections.index(label.section) :]
        else:
            if isinstance(label, str):
                self._after_sections = label
                if label not in (DATA, FIRST_FETCH):
                    return None
            sections.clear()
        return sections[-1].name if sections else self._after_sections

    def _end_step(self, batches: int, now: float) -> None:
        self.steps_done += batches
        if self._before_backward and not self._has_forward_mark:
            for parts, amount in zip((self._seconds, self._waited), self._before_backward):  # noqa: B905
                if parts:
                    parts[_FORWARD], parts[_OTHER] = amount, parts[_OTHER] - amount
        self.has_waited |= self._waited is not None
        phases = tuple(self._seconds)
        waited = tuple(self._waited) if self._waited else _NO_WAITING
        self.steps.append(Step(self.steps_done, batches, now, sum(phases), phases, waited))
        self._seconds[:] = _NO_WAITING
        self._waited = self._before_backward = None
        self._has_forward_mark = False
