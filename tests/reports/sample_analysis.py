"""An analysis with every table filled, in which each foreign name is `name`."""

from stepwatch.formats import analysis as results

AWKWARD_NAMES = [
    "=SUM(1,2)",
    " +1",
    "-2+3",
    "@cell",
    "\t=1",
    "'); DROP TABLE ranks; --",
    'a,"b"\r\nc',
    "[bold]x[/nope] :smile:",
    "\x1b[2J\x1b]0;title\x07\x9b\x00",
    "名前 é",
]


def sample_window(name="plain", world_size=2):
    late = world_size - 1
    times = {
        "duration_us": 100_000.0,
        "comm_us": 42_000.0,
        "transfer_us": 2_000.0,
        "wait_us": 40_000.0,
        "compute_us": 50_000.0,
        "overlap_us": 0.0,
        "overlap_pct": 0.0,
        "exposed_us": 42_000.0,
        "exposed_transfer_us": 2_000.0,
        "exposed_wait_us": 40_000.0,
        "idle_us": 8_000.0,
    }
    speed = {"bytes": 4_000_000, "algorithm_gbps": 2.0, "bus_gbps": 3.0}
    traffic = {"calls": 2, "matched": 2, "comm_us": 42e3, "transfer_us": 2e3, "wait_us": None}
    return results.Window(
        steps=[8, 9],
        world_size=world_size,
        missing_ranks=[],
        warnings=[f"repaired {name}"],
        straggler=results.Straggler(
            rank=late,
            caused_wait_us=40_000.0,
            share_pct=100.0,
            last_in=2,
            collectives=2,
            doing=[results.Activity(name=name, time_us=39_000.0)],
        ),
        ranks=[
            results.RankResult(
                **times,
                rank=rank,
                collectives=2,
                matched=2,
                bytes=None,
                caused_wait_us=40_000.0 if rank == late else 0.0,
                last_in=2 * (rank == late),
                host=name,
                source=f"rank-{rank}.json",
                clock_offset_us=-5.5,
                shift_us=0.0,
            )
            for rank in range(world_size)
        ],
        verdict=results.Verdict(
            kind="straggler",
            headline=f"rank {late} held the others up",
            evidence=[f"it was in {name}"],
            saving_us_per_step=20_000.0,
            saving_pct=40.0,
            advice=["Add loader workers."],
        ),
        device="cpu",
        duration_us=100_000.0,
        step_us=50_000.0,
        transfer_is_upper_bound=False,
        step_results=[
            results.StepResult(**times, step=step, start_us=0.0, late_rank=late) for step in (8, 9)
        ],
        rank_steps=[results.RankStepResult(**times, step=8, rank=0, collectives=1)],
        groups=[
            results.GroupResult(
                **traffic, **speed, name=group, ranks=[0, 1], size=2, inferred=False, late_rank=late
            )
            for group in (name, "other")
        ],
        operations=[
            results.OperationResult(**traffic, **speed, operation="all_reduce", group=name)
        ],
        collectives=[
            results.CollectiveResult(
                **speed,
                operation="all_reduce",
                group=name,
                step=8,
                sequence=None,
                start_us=100.0,
                ranks=2,
                transfer_us=1_000.0,
                wait_us=20_000.0,
                longest_wait_us=20_000.0,
                last_rank=late,
            )
        ],
        waits=[
            results.Wait(waiter=rank, cause=late, wait_us=40_000.0, direct_us=40_000.0)
            for rank in range(late)
        ],
        links=[
            results.Link(
                source=rank, target=rank + 1, kind="modelled", bytes=9, gbps=3.0, slow=rank == 500
            )
            for rank in range(late)
        ],
        metadata={name: name},
    )


def sample_analysis(name="plain", world_size=2, windows=1):
    return results.Analysis(
        windows=[sample_window(name, world_size) for _ in range(windows)],
        unreadable=[results.Unreadable(path=name, reason="cut off")],
    )
