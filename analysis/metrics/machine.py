"""Set a job's bandwidths beside what `stepwatch probe` measured on the same machines."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from ...common.errors import InputError
from ...common.locations import Location
from ...formats.analysis import Analysis, Window
from ...formats.probe import ProbeResult
from ..arrays import median

ProbeSource = Location | Mapping[str, Any] | ProbeResult
LARGEST_PROBE_BYTES = 256 << 20


def machine_gbps(probe: ProbeResult, operation: str, size: float) -> float | None:
    """What the machine did at this size. all_reduce stands in for what wasn't probed."""
    links = [link for link in probe.links if link.gb_per_s > 0]
    if operation == "send_recv" and links:
        speed = median([link.gb_per_s for link in links]) * 1e3
        latency = median([link.latency_us for link in links])
        probed = median([link.bytes for link in links])
        return size / (latency * max(1 - size / max(probed, 1), 0) + size / speed) / 1e3
    usable = [each for each in probe.collectives if each.bytes > 0 and each.busbw_gb_per_s > 0]
    points = [each for each in usable if each.op == operation]
    points = points or [each for each in usable if each.op == "all_reduce"]
    if not points:
        return None
    sizes, speeds = np.log(sorted((each.bytes, each.busbw_gb_per_s) for each in points)).T
    # Below the smallest size the time is all latency, so bandwidth falls with the size.
    below = min(np.log(size) - sizes[0], 0)
    return float(np.exp(np.interp(np.log(size), sizes, speeds) + below))


def load_probe(source: ProbeSource) -> ProbeResult:
    """Take a probe's result as a path, a URL or its decoded JSON."""
    if isinstance(source, ProbeResult):
        return source
    name = "probe" if isinstance(source, Mapping) else os.fspath(source)
    try:
        if isinstance(source, Mapping):
            return msgspec.convert(source, ProbeResult)
        import fsspec

        with fsspec.open(name, "rb") as file:
            return msgspec.json.decode(file.read(LARGEST_PROBE_BYTES), type=ProbeResult)
    except msgspec.DecodeError as error:
        raise InputError(f"{name}: not a result of `stepwatch probe`: {error}") from None
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def add_machine_share(analysis: Analysis, probe: ProbeSource) -> None:
    """Fill in every `machine_pct`. This needs no traces."""
    loaded = load_probe(probe)
    for window in analysis.windows:
        _add_to_window(window, loaded)


def _add_to_window(window: Window, probe: ProbeResult) -> None:
    def share(operation: str, size: float | None, gbps: float | None) -> float | None:
        best = machine_gbps(probe, operation, size) if size and gbps else None
        return round(100 * gbps / best, 2) if best and gbps else None

    for each in window.collectives:
        each.machine_pct = share(each.operation, each.bytes, each.bus_gbps)
    totals = {group.name: [0.0, 0.0] for group in window.groups}
    for row in window.operations:
        row.machine_pct = share(row.operation, (row.bytes or 0) / row.calls, row.bus_gbps)
        if row.machine_pct is not None:
            time = row.transfer_us or row.comm_us
            totals[row.group][0] += row.machine_pct * time
            totals[row.group][1] += time
    for group in window.groups:
        weighted, time = totals[group.name]
        group.machine_pct = round(weighted / time, 2) if time else None

    verdict = window.verdict
    top = max(window.operations, key=lambda row: row.transfer_us or 0, default=None)
    if verdict.kind == "communication" and top and top.machine_pct is not None:
        verdict.evidence = [line for line in verdict.evidence if "the probe" not in line]
        verdict.evidence.insert(1, f"that is {top.machine_pct:.0f}% of what the probe measured")
        verdict.advice = [line for line in verdict.advice if "--probe" not in line]
    if note := _mismatch(window, probe):
        window.warnings = [*(each for each in window.warnings if each != note), note]


def _mismatch(window: Window, probe: ProbeResult) -> str | None:
    if not probe.collectives:
        return "the probe ran on one rank, so it has no bandwidth to compare with"
    if probe.backend and window.backend and probe.backend not in window.backend:
        return f"the probe used {probe.backend} and the job {window.backend}: shares mean little"
    if probe.world_size != window.world_size:
        return f"the probe ran on {probe.world_size} ranks and the job on {window.world_size}"
    return None
