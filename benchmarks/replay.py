"""Missed and false alarms of the detectors, on seeded step tables with a known truth.

Healthy jobs have 2 to 16 ranks and 2,000 steps of 100 ms, and are judged every 40 steps, as a
live job is; every twentieth job is judged after each step, as a job with long steps is. Any line
there is a false alarm. Where ranks truly take turns, a line that names a rank or a stage is one.
A faulty job is judged after each step, until its right line comes.

`--without RULE` switches one rule off, to show what it is worth.
"""

import argparse
import statistics
from collections import Counter
from dataclasses import replace

from stepwatch.analysis.diagnosis.thresholds import THRESHOLDS
from tests.runtime.stragglers import replay

STEPS = 2_000
KINDS = [*replay.HEALTHY, "ranks take turns"]
WITHOUT = {
    "patience": ("straggler", {"starved_patience_seconds": 0.0}),
    "least-lag": ("straggler", {"least_steps_lost": 0.0}),
    "noise": ("straggler", {"chance": 1.0}),
    "turns-error": ("imbalance", {"standard_errors": 0.0, "most_of_one_rank": 1.0}),
    "bunching": ("pauses", {"chance": 1.0}),
    "slowdown-noise": ("slowdown", {"above_noise": 0.0}),
    "slowdown-paused": ("slowdown", {"most_paused_share": 1e9}),
}
WITHIN_STEPS = {"a rank at twice the time": 6, "a rank 20% slower": 30}


def false_alarms(kinds, steps, first_seed, thresholds):
    counts, alarms = Counter(), Counter()
    for number in range(steps // STEPS):
        kind, seed = kinds[number % len(kinds)], first_seed + number // len(kinds)
        is_healthy = kind in replay.HEALTHY
        made = replay.healthy(kind, seed, STEPS) if is_healthy else replay.uneven(seed, STEPS)
        counts[kind] += STEPS
        for step, found in made.findings(1 if seed % 20 == 19 else 40, thresholds):
            if is_healthy or found.ranks or found.kind != "imbalance":
                alarms[kind] += 1
                print(f"  {kind}, seed {seed}, step {step}: {found.message[:110]}", flush=True)
    print(f"{'no fault':46}{'steps':>10}{'false alarms':>14}")
    for kind in kinds:
        print(f"{kind:46}{counts[kind]:>10,}{alarms[kind]:>14}", flush=True)
    return alarms.total() / max(counts.total(), 1) < 1e-6


def missed_alarms(jobs, thresholds):
    print(f"{'fault':46}{'missed':>10}{'wrong':>7}{'steps: median':>15}{'most':>6}")
    is_met = True
    for kind in replay.FAULTS:
        delays, wrong = [], 0
        for seed in range(jobs):
            fault = replay.faulty(kind, seed)
            for step, found in fault.replay.replayed(1, thresholds):
                if found.message.startswith(fault.line) and step > fault.onset:
                    delays.append(step - fault.onset)
                    break
                if found.ranks or found.kind != "imbalance":  # Uneven ranks do take turns.
                    wrong += 1
                    print(f"  {kind}, seed {seed}, step {step}: {found.message[:110]}")
        missed, most = jobs - len(delays), max(delays, default=0)
        median = statistics.median(delays or [0])
        print(f"{kind:46}{f'{missed} of {jobs}':>10}{wrong:>7}{median:>15.0f}{most:>6}", flush=True)
        is_met &= not wrong and not missed and most <= WITHIN_STEPS.get(kind, most)
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_008_000, help="without a fault")
    parser.add_argument("--jobs", type=int, default=28, help="for each fault")
    parser.add_argument("--seed", type=int, default=0, help="of the first job without a fault")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="of those jobs")
    parser.add_argument("--without", choices=WITHOUT)
    arguments, thresholds = parser.parse_args(), THRESHOLDS
    if arguments.without:
        detector, changes = WITHOUT[arguments.without]
        thresholds = replace(
            thresholds, **{detector: replace(getattr(thresholds, detector), **changes)}
        )
    is_met = not arguments.jobs or missed_alarms(arguments.jobs, thresholds)
    if arguments.steps:
        is_met &= false_alarms(arguments.kinds, arguments.steps, arguments.seed, thresholds)
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
