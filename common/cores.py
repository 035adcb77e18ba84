"""The CPU cores that this process may use."""

import psutil


def usable_cores() -> list[int]:
    if not hasattr(psutil.Process, "cpu_affinity"):  # macOS has no affinity.
        return list(range(psutil.cpu_count() or 1))
    return list(psutil.Process().cpu_affinity())
