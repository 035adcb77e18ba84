"""An analysis in the terminal: each window's verdict, then the tables behind it."""

from ...common.formatting import byte_size, micros, percent, printable, rank_list
from ...formats.analysis import Analysis, Link, Times, Traffic, Window
from .console import MOST_MATRIX_RANKS, MOST_ROWS, Rows, Terminal, flagged, known, rate, shown_of
from .text import verdict_lines

_TIMES = ("compute", "comm", "transfer", "wait", "overlap", "exposed", "idle")


def print_analysis(console: Terminal, analysis: Analysis) -> None:
    for place, window in enumerate(analysis.windows):
        if place:
            console.print()
        if window.run_id and len({each.run_id for each in analysis.windows}) > 1:
            console.say(f"Run {window.run_id}", "dim")
        headline, *details = verdict_lines(window, complete=True)
        console.say(headline, "bold")
        for line in details:
            console.say(line)
        for section in (_ranks, _steps, _operations, _groups, _waits, _links):
            section(console, window)


def _times(times: Times) -> list[str]:
    spans = (times.compute_us, times.comm_us, times.transfer_us, times.wait_us)
    return [
        *(known(span, micros) for span in spans),
        known(times.overlap_pct, percent),
        micros(times.exposed_us),
        known(times.idle_us, micros),
    ]


def _ranks(console: Terminal, window: Window) -> None:
    by_blame = sorted(window.ranks, key=lambda rank: -(rank.caused_wait_us or 0))
    shown = sorted(by_blame[:MOST_ROWS], key=lambda rank: rank.rank)
    straggler = window.straggler.rank if window.straggler else None
    rows: Rows = (
        [
            flagged(str(rank.rank), rank.rank == straggler),
            f"{rank.matched}/{rank.collectives}",
            *_times(rank),
            known(rank.caused_wait_us, micros),
        ]
        for rank in shown
    )
    title = f"Ranks, over {micros(window.duration_us)}"
    if window.transfer_is_upper_bound:
        title += " (transfer is an upper bound)"
    note = shown_of(len(shown), len(window.ranks), "those that caused the most waiting")
    console.table(title, ["rank", "matched", *_TIMES, "caused"], rows, note=note)


def _steps(console: Terminal, window: Window) -> None:
    if len(window.step_results) < 2:
        return
    longest = sorted(window.step_results, key=lambda step: -step.duration_us)[:MOST_ROWS]
    rows: Rows = (
        [str(step.step), micros(step.duration_us), *_times(step), known(step.late_rank)]
        for step in sorted(longest, key=lambda step: step.step)
    )
    note = shown_of(len(longest), len(window.step_results), "the longest")
    header = ["step", "time", *_TIMES, "late"]
    console.table("Steps, as means over the ranks", header, rows, note=note)


def _traffic_header(window: Window) -> list[str]:
    probed = ["of machine"] if _was_probed(window) else []
    return ["calls", "size", "comm", "transfer", "wait", "alg GB/s", "bus GB/s", *probed]


def _traffic(window: Window, traffic: Traffic) -> list[str]:
    return [
        str(traffic.calls),
        known(traffic.bytes, byte_size),
        *(known(span, micros) for span in (traffic.comm_us, traffic.transfer_us, traffic.wait_us)),
        known(traffic.algorithm_gbps, rate),
        known(traffic.bus_gbps, rate),
        *([known(traffic.machine_pct, percent)] if _was_probed(window) else []),
    ]


def _was_probed(window: Window) -> bool:
    return any(each.machine_pct is not None for each in window.operations)


def _operations(console: Terminal, window: Window) -> None:
    shown = window.operations[:MOST_ROWS]
    rows: Rows = ([each.operation, each.group, *_traffic(window, each)] for each in shown)
    note = shown_of(len(shown), len(window.operations), "those that took the most time")
    header = ["operation", "group", *_traffic_header(window)]
    console.table("Operations", header, rows, names=2, note=note)


def _groups(console: Terminal, window: Window) -> None:
    if len(window.groups) < 2:
        return
    shown = sorted(window.groups, key=lambda group: (not group.slow, -group.comm_us))[:MOST_ROWS]
    rows: Rows = (
        [
            flagged(group.name, group.slow),
            rank_list(group.ranks, most_runs=4).partition(" ")[2] if group.ranks else known(None),
            *_traffic(window, group),
            known(group.late_rank),
        ]
        for group in shown
    )
    title = "Process groups" + (" (* is slow)" if any(group.slow for group in shown) else "")
    note = shown_of(len(shown), len(window.groups), "slow ones, then those that took the most time")
    header = ["group", "ranks", *_traffic_header(window), "late"]
    console.table(title, header, rows, names=2, note=note)


def _waits(console: Terminal, window: Window) -> None:
    waits = [wait for wait in window.waits if wait.wait_us > 0]
    if len(window.ranks) <= MOST_MATRIX_RANKS:
        cells = {(wait.waiter, wait.cause): micros(wait.wait_us) for wait in waits}
        console.matrix("Who made whom wait (each row waited for the columns)", cells)
        return
    longest = sorted(waits, key=lambda wait: -wait.wait_us)[:MOST_ROWS]
    rows: Rows = ([str(wait.waiter), str(wait.cause), micros(wait.wait_us)] for wait in longest)
    note = shown_of(len(longest), len(waits), "the longest")
    console.table("Who made whom wait", ["rank", "waited for", "time"], rows, note=note)


def _links(console: Terminal, window: Window) -> None:
    if len({end for x in window.links for end in (x.source, x.target)}) <= MOST_MATRIX_RANKS:
        for kind in ("measured", "modelled"):
            links = {(x.source, x.target): x for x in window.links if x.kind == kind}
            sizes = {ends: byte_size(link.bytes) for ends, link in links.items()}
            console.matrix(f"Traffic, {kind} (each row sent to the columns)", sizes)
            speeds = {ends: flagged(known(x.gbps, rate), x.slow) for ends, x in links.items()}
            note = "* is slow" if any(link.slow for link in links.values()) else ""
            console.matrix(f"Bandwidth, {kind}, in GB/s", speeds, note)
            ways = {ends: printable(x.transport) for ends, x in links.items() if x.transport}
            console.matrix("Transport", ways)
        return

    def telling(link: Link) -> tuple[bool, bool, int]:
        return not link.slow, link.kind != "measured", -link.bytes

    shown = sorted(window.links, key=telling)[:MOST_ROWS]
    rows: Rows = (
        [
            flagged(f"{link.source} to {link.target}", link.slow),
            printable(f"{link.kind}, {link.transport}") if link.transport else link.kind,
            byte_size(link.bytes),
            known(link.gbps, rate),
        ]
        for link in shown
    )
    title = "Traffic between ranks" + (" (* is slow)" if any(x.slow for x in shown) else "")
    note = shown_of(len(shown), len(window.links), "slow, then measured, then the busiest")
    console.table(title, ["link", "kind", "size", "GB/s"], rows, names=2, note=note)
