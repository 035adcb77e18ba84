"""Run folders and analyses of any size, with known content. Times are seconds after BEGAN."""

import json
import random
from dataclasses import replace
from pathlib import Path

import msgspec

from stepwatch.formats import analysis as results
from stepwatch.formats.job import JOB_FILE, Attempt, Job
from stepwatch.formats.progress import Progress
from stepwatch.formats.stall_report import Collective, Frame, RankState, Stack, StallReport
from stepwatch.runtime.progress.goodput import goodput_of

BEGAN = 1_700_000_000.0
RUN = "20231114-221320-000aaaa"
LATER_RUN = "20231114-231320-000bbbb"
PHASES = {"data": 0.1, "forward": 0.3, "backward": 0.5, "optimizer": 0.07, "other": 0.03}


class MadeUpRun:
    def __init__(self, folder, run_id=RUN, stage="fit", ranks=2, host="elsewhere", at=0.0, **start):
        self.folder, self.id, self.stage, self.ranks = Path(folder), run_id, stage, ranks
        self.began, self.now, self.step = at, at, 0
        start = {"framework": "lightning", "world_size": ranks, "host": host, "pid": 1, **start}
        self.event("start", stage=stage, rank=0, **start)

    def log(self, rank=0):
        return self.folder / "events" / self.id / f"rank-{rank}.jsonl"

    def event(self, kind, on_rank=0, **fields):
        self.log().parent.mkdir(parents=True, exist_ok=True)
        line = {"format": 1, "time": BEGAN + self.now, "kind": kind, **fields}
        with self.log(on_rank).open("a") as file:
            file.write(json.dumps(line) + "\n")

    def write(self, name, **content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": 1, "time": BEGAN + self.now, **content}))

    def train(self, steps=10, seconds=0.1, slowest=None):
        self.step += steps
        self.now += steps * seconds
        self.event(
            "pace",
            train_step=self.step,
            steps=steps,
            step_seconds=seconds,
            slowest_seconds=slowest or 1.2 * seconds,
            phases={name: share * seconds for name, share in PHASES.items()},
        )

    def pause(self, kind, seconds):
        self.now += seconds
        self.event(kind, train_step=self.step, seconds=seconds)

    def stall(self, seconds=48.0, culprit=1, recovers=True, code="time.sleep(60)", **verdict):
        """Every rank raises it after 30 s, as in a real job."""
        self.now += 30
        step = self.step
        for rank in range(self.ranks):
            message = f"STALL on rank {rank}: 30 s in backward at step {step}"
            self.event("stall", rank, train_step=step, seconds=30.0, message=message)
        self.now += 1
        report = replace(self._stall_report(culprit, code), **verdict)
        number = len(list(self.folder.glob(f"stalls/{self.id}-*.json"))) + 1
        self.write(file := f"stalls/{self.id}-{number}.json", **report.to_dict())
        said = {"ranks": report.culprits, "message": report.message, "report": file}
        self.event("culprit", culprit, train_step=step, **said)
        self.now += seconds - 31
        for rank in range(self.ranks if recovers else 0):
            self.event("recovered", rank, train_step=step, seconds=seconds, message="RECOVERED")

    def beat(self, state="running", total=100, time=None, **fields):
        progress = Progress(
            **{
                "percent": 100 * self.step / total,
                "eta_seconds": 0.1 * (total - self.step),
                "train_step": self.step,
                "train_steps": total,
                "step": self.step,
                "steps": total,
                "phase": "backward",
                "state": state,
                "stage": self.stage,
                "run_id": self.id,
                "elapsed_seconds": self.now - self.began,
                "step_seconds": 0.1,
                **fields,
            }
        )
        self.write("progress.json", **progress.to_dict(), time=time or BEGAN + self.now)

    def paces(self, changes=None):
        usual = {"phase": "backward", "phase_seconds": 0.01, "train_step": self.step}
        usual |= {"step_seconds": 0.1, "own_seconds": 0.06, "heard_seconds": 0.1}
        rows = [
            {"rank": rank, "host": f"node-{rank // 8}", **usual, **(changes or {}).get(rank, {})}
            for rank in range(self.ranks)
        ]
        self.write("ranks.json", run_id=self.id, ranks=rows)

    def profile(self, *windows):
        for window in windows:
            window.run_id = self.id
            self.event("window", steps=window.steps, folder="traces/dropped", pause_seconds=0.01)
        analysis = results.Analysis(windows=list(windows))
        (self.folder / "analysis.json").write_bytes(analysis.to_json())

    def usage(self, leaking=None, device=True):
        """Memory is level, but for the host memory of the rank that is `leaking`."""
        host = [2000 + 10 * (rank % 7) for rank in range(self.ranks)]
        if leaking is not None:
            host[leaking] += round(30 * self.now**0.5)
        self.event(
            "usage",
            train_step=self.step,
            samples_per_second=640.0,
            tokens_per_second=1.3e6,
            host_mb=host,
            device_mb=[40_000 + rank for rank in range(self.ranks * device)],
        )

    def attempt(self, ending, earlier=(), first_step=0, stalled=0.0, **fields):
        """Write job.json with this run as the last attempt, and return all of them."""
        lasted = self.now - self.began
        seconds = {"start-up": 5.0, "checkpoints": 1.0, "stalls": stalled}
        own = Attempt(
            run_id=self.id,
            folder=str(self.folder),
            began=BEGAN + self.began - 5,
            ended=BEGAN + self.now,
            ending=ending,
            first_step=first_step,
            last_step=self.step,
            seconds={**seconds, "work": lasted - stalled - 1},
            checkpoints=2,
            stalls=int(stalled > 0),
            **fields,
        )
        attempts = [*earlier, own]
        job = Job(run_id=self.id, goodput=goodput_of(attempts), attempts=attempts)
        (self.folder / JOB_FILE).write_bytes(msgspec.json.encode(job))
        return attempts

    def end(self, state="finished", **fields):
        self.beat(state, total=self.step or 1)
        wall = self.now - self.began
        self.event("end", state=state, wall_seconds=wall, productive_share=0.9, **fields)

    def _stall_report(self, culprit, code):
        loop = [Frame("/usr/lib/python3.11/site-packages/loops.py", n, "run") for n in range(20)]
        main, hung = Frame("/job/train.py", 9, "main"), Frame("/job/dataset.py", 57, "load", code)
        others = tuple(rank for rank in range(self.ranks) if rank != culprit)
        waiting = {"phase": "backward", "collective": Collective("all_reduce", 1682)}
        stuck = {"phase": "data", "line": hung, "host": f"node-{culprit // 8}"}
        return StallReport(
            run_id=self.id,
            time=BEGAN + self.now,
            cause="hang",
            culprits=(culprit,),
            message=f"STALL culprit: rank {culprit}, in data at step {self.step}: {hung}",
            advice="Look at what that line waits for.",
            train_step=self.step,
            ranks=(
                RankState(culprit, "stuck", train_step=self.step, **stuck),
                *(RankState(rank, "waiting", train_step=self.step, **waiting) for rank in others),
            ),
            stacks=(
                Stack((culprit,), "training", (main, *loop, hung)),
                Stack(others, "training", (main, *loop)),
            ),
        )


def made_up_window(ranks=4, late=1, first_step=7, saving_pct=20.0, name="aten::mm", groups=2):
    """Rank `late` makes the others wait. Its send to the next rank is slow."""
    rng = random.Random(first_step)
    steps = list(range(first_step, first_step + 3))
    waits = [0.0 if rank == late else rng.uniform(55e3, 65e3) for rank in range(ranks)]
    links = [
        results.Link(source=a, target=(a + hop) % ranks, kind=kind, bytes=size, gbps=rate)
        for kind, hop, size in (("measured", 1, 4_000_000), ("modelled", 2, 90_000_000))
        for a in range(ranks)
        for rate in [rng.uniform(9, 11)]
    ]
    links[late].slow, links[late].gbps = True, 1.0
    operations = [_operation(number) for number in range(groups)]
    lanes = sorted({late, *range(min(ranks, 31))})
    return results.Window(
        steps=steps,
        world_size=ranks,
        missing_ranks=[],
        warnings=[],
        straggler=results.Straggler(
            rank=late, caused_wait_us=sum(waits), share_pct=100.0, last_in=6, collectives=6
        ),
        ranks=[_rank(rank, wait, sum(waits) * (rank == late)) for rank, wait in enumerate(waits)],
        verdict=results.Verdict(
            kind="straggler",
            headline=f"Rank {late} holds up the others.",
            evidence=[f"It was in {name} meanwhile."],
            advice=["Look at its loader."],
            saving_us_per_step=1e3 * saving_pct,
            saving_pct=saving_pct,
        ),
        device="gpu",
        duration_us=300e3,
        step_us=100e3,
        transfer_is_upper_bound=False,
        groups=[_group(operation, ranks, late) for operation in operations],
        operations=operations,
        waits=[
            results.Wait(waiter=rank, cause=late, wait_us=wait, direct_us=wait)
            for rank, wait in enumerate(waits)
            if wait
        ],
        links=links,
        timeline=results.StepTimeline(
            step=steps[1],
            duration_us=100e3,
            lanes=[_lane(rank, waits[rank] / 3, name, rng) for rank in lanes],
            ranks_left_out=ranks - len(lanes),
        ),
    )


def _rank(rank, wait, caused):
    comm = {"comm_us": wait + 30e3, "transfer_us": 30e3, "wait_us": wait}
    exposed = {"exposed_us": wait + 30e3, "exposed_transfer_us": 30e3, "exposed_wait_us": wait}
    return results.RankResult(
        **comm,
        **exposed,
        duration_us=300e3,
        compute_us=200e3,
        idle_us=70e3 - wait,
        overlap_us=0.0,
        overlap_pct=0.0,
        clock_offset_us=0.0,
        shift_us=0.0,
        collectives=6,
        matched=6,
        bytes=10**8,
        last_in=6 if caused else 0,
        rank=rank,
        caused_wait_us=caused,
        host=f"node-{rank // 8}",
        source=f"rank{rank}.pt.trace.json.gz",
    )


def _operation(number):
    """The first takes longest and is smallest; the second was never matched."""
    measured = dict.fromkeys(("transfer_us", "wait_us", "algorithm_gbps", "bus_gbps"))
    if number != 1:
        measured = {"transfer_us": 9e3, "wait_us": 2e4, "algorithm_gbps": 5.0, "bus_gbps": 9.0}
    return results.OperationResult(
        **measured,
        operation=("all_reduce", "all_gather", "broadcast")[number % 3],
        group=str(number),
        calls=6,
        matched=6 * (number != 1),
        bytes=900 * 100**number if number < 4 else 10**6,
        comm_us=30e3 / (number + 1),
    )


def _group(operation, ranks, late):
    traffic = {name: getattr(operation, name) for name in results.Traffic.__struct_fields__}
    members = {"ranks": list(range(min(ranks, 4))), "size": min(ranks, 4), "late_rank": late}
    slow = operation.group == "2"
    return results.GroupResult(
        **traffic, **members, name=operation.group, inferred=False, slow=slow
    )


def _lane(rank, wait, name, rng):
    busy = 90e3 - wait
    spans = [
        results.Bar("compute", name, busy * at / 400, busy / 400 * rng.uniform(0.5, 1))
        for at in range(400)
    ]
    spans += [results.Bar("wait", "all_reduce", busy, wait)] if wait else []
    spans.append(results.Bar("transfer", "all_reduce", 90e3, 10e3))
    return results.Lane(rank=rank, spans=spans)


def restarted_job(folder_of, ranks=2):
    """Two attempts are aborted in stalls, at steps 550 and 850, and the third is still open.

    `folder_of` gives a run id its folder. Return the third run and the attempts before it.
    """
    attempts, now = [], 0.0
    for number, (first, last) in enumerate([(0, 550), (300, 850), (600, 1000)]):
        run_id = f"20231114-22{number}000-000aaaa"
        run = MadeUpRun(folder_of(run_id), run_id, ranks=ranks, at=now)
        run.step = first
        while run.step < last:
            run.train(50)
            run.usage(leaking=1)
        if number == 2:
            return run, attempts
        run.stall(60, culprit=number, recovers=False, code=f"wait_in_attempt({number + 1})")
        cause = f"STALL culprit: rank {number}"
        attempts = run.attempt("aborted", attempts, first, stalled=60, cause=cause)
        now = run.now + 25


def long_run(folder, ranks, steps, stretches, windows=1):
    """A job with a straggler, a slowdown, two stalls, validations, checkpoints and profiles."""
    rng, run, late = random.Random(0), MadeUpRun(folder, ranks=ranks), ranks * 2 // 3
    for rank in range(1, ranks):
        run.event("start", rank, stage="fit", rank=rank, world_size=ranks)
    for at in range(1, stretches + 1):
        seconds = rng.gauss(0.1, 0.002) * (1.25 if at > 0.7 * stretches else 1)
        run.train(steps // stretches, seconds, seconds * rng.uniform(1.05, 1.3))
        if at % (stretches // 20) == 0:
            run.pause("validation", 0.0002 * steps)
            run.usage(leaking=ranks // 3)
        if at % (stretches // 5) == 0:
            run.pause("checkpoint", 0.0001 * steps)
        if at in (stretches // 3, stretches // 2):
            run.stall(culprit=late)
        if at == int(0.7 * stretches):
            said = f"STRAGGLER: rank {late}, data 35 ms against 10 ms. Look at its loader."
            found = {"culprit": late, "phase": "data", "cost_share": 0.2, "message": said}
            run.event("straggler", train_step=run.step, **found)
    firsts = [7 + number * steps // windows for number in range(windows)]
    run.profile(*(made_up_window(ranks, late, first, groups=ranks // 4 + 2) for first in firsts))
    run.paces({late: {"own_seconds": 0.09}})
    run.end()
    return run
