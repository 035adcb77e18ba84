"""Numbers and names as people read them."""

from collections.abc import Iterable
from itertools import groupby


def duration(seconds: float) -> str:
    """0.118 gives '118 ms', 48 gives '48 s' and 161 gives '2m41s'."""
    if seconds < 0.0009995:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 0.00995:
        return f"{seconds * 1e3:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest} s"


def micros(microseconds: float) -> str:
    return duration(microseconds / 1e6)


def byte_size(count: float) -> str:
    """Decimal units, as bandwidths use them."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def percent(value: float) -> str:
    return f"{value:.0f}%" if value >= 9.95 else f"{value:.1f}%"


def rank_list(ranks: Iterable[int], most_runs: int = 8) -> str:
    """'rank 1' or 'ranks 0, 2-7', cut short after `most_runs` runs of neighbours."""
    ordered = sorted(set(ranks))
    if not ordered:
        return "no rank"
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    shown = ", ".join(
        str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most_runs]
    )
    hidden = sum(map(len, runs[most_runs:]))
    noun = "rank" if len(ordered) == 1 else "ranks"
    return f"{noun} {shown}" + (f" and {hidden} more" if hidden else "")


def printable(text: str) -> str:
    """Foreign text on one line, with control characters spelled out so no terminal obeys them."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
