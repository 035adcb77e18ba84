"""Something that a user should know of. Its line in the log is made from it, and never parsed."""

from dataclasses import dataclass, field
from typing import Any

from ...formats.events import FindingEvent, FindingKind


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: FindingKind
    prefix: str
    """How its line begins. People search for this."""
    evidence: str
    headline: str = ""
    advice: str = ""
    details: str | None = None
    """Lines that follow it in the log. Where there are none, the advice ends the line itself."""
    train_step: int = 0
    ranks: tuple[int, ...] = ()
    phase: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    """Further fields of its event."""

    @property
    def message(self) -> str:
        advice = f". {self.advice}" if self.advice and self.details is None else ""
        return f"{self.prefix}{self.evidence}{advice}"

    def to_event(self) -> FindingEvent:
        shared = {
            name: getattr(self, name)
            for name in FindingEvent.__struct_fields__
            if hasattr(self, name)
        }
        return FindingEvent(**shared, **self.figures)
