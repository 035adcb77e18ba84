"""The one finding that matters most in a window, with its evidence."""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from ...common.formatting import byte_size, micros, printable, rank_list
from ...formats.analysis import Straggler, Verdict, VerdictKind, Window
from ..arrays import median
from ..intervals import length
from ..metrics.links import Pair
from ..metrics.split import Split
from ..metrics.times import RankTime
from . import advice
from .cause_advice import FOR_BUBBLES, FOR_HEAVY_STAGE, FOR_TURNS
from .imbalance import WindowImbalance
from .straggler import LEAST_LATENESS_ON_HOST_US, Lateness
from .straggler_activity import EARLIER, KERNELS, LEAST_SHARE, UNTRACED
from .thresholds import THRESHOLDS

# A cause is worth a verdict once it takes this share of the time.
SLOW_LINK_SHARE = 0.03
UNEVEN_SHARE = 0.15
COMMUNICATION_SHARE = 0.20
IDLE_SHARE = 0.30


@dataclass
class Diagnosis:
    """Words the verdict on a window whose figures are complete."""

    window: Window
    split: Split
    times: dict[int, RankTime]
    lateness: Lateness | None
    slow_groups: dict[str, float]  # The time lost, by name.
    slow_links: dict[Pair, float]
    imbalance: WindowImbalance

    def verdict(self) -> Verdict:
        window, slow = self.window, self._slow_link()
        if window.straggler and self.lateness:
            late = self._straggler(window.straggler, self.lateness)
            # A slow link makes its ranks late everywhere else.
            chosen = slow if slow and self._on_slow_link(self.lateness) else late
        else:
            found = [each for each in (self._uneven(), self._communication(), self._idle()) if each]
            worst = max(found, key=lambda each: each.saving_pct or 0, default=None)
            stage = self._heavy_stage()
            if stage and worst and worst.kind != "uneven":
                stage = stage if (stage.saving_pct or 0) >= (worst.saving_pct or 0) else None
            worst = stage or worst
            chosen = slow or self._unknown(worst) or worst or self._healthy()
        if window.missing_ranks:
            chosen.advice.insert(0 if chosen.kind != "straggler" else 1, advice.FOR_MISSING_RANKS)
        return chosen

    def _mean(self, field: str) -> float:
        known = [time for rank in self.window.ranks if (time := getattr(rank, field)) is not None]
        return sum(known) / len(known) if known else 0.0

    def _share(self, time: float) -> float:
        return min(time / self._mean("duration_us"), 1.0) if time else 0.0

    def _percent(self, time: float) -> str:
        share = 100 * self._share(time)
        return f"{share:.0f}%" if share >= 9.5 else f"{share:.1f}%"

    def _each_step(self, time: float) -> str:
        steps = len(self.window.steps)
        return f"{micros(time / steps)} per step" if steps else f"{micros(time)} in all"

    def _make(
        self, kind: VerdictKind, headline: str, evidence: list[str], saving: float, tips: list[str]
    ) -> Verdict:
        steps = len(self.window.steps)
        return Verdict(
            kind=kind,
            headline=printable(headline),
            evidence=[printable(line) for line in evidence],
            saving_us_per_step=round(saving / steps, 3) if steps else None,
            saving_pct=round(100 * self._share(saving), 2),
            advice=list(tips),
        )

    def _straggler(self, straggler: Straggler, lateness: Lateness) -> Verdict:
        rank, doing = straggler.rank, straggler.doing
        host = f" on {straggler.host}" if straggler.host else ""
        evidence = [
            f"it came last in {straggler.last_in} of its {straggler.collectives} collectives and "
            f"caused {straggler.share_pct:.0f}% of all waiting",
        ]
        if doing:
            broad, event = doing[0], doing[-1].name
            named = len(doing) > 1 and event not in advice.FOR_STRAGGLER
            extra = f"instead it spent an extra {self._each_step(broad.time_us)} in {broad.name}"
            evidence.append(f"{extra}, mostly in {event}" if named else extra)
        tips = advice.FOR_STRAGGLER.get(doing[0].name if doing else "", advice.FOR_ANY_STRAGGLER)
        if idle := self._idle_device(straggler, lateness):
            evidence.append(idle)
            if not doing or doing[0].name not in ("data", UNTRACED, EARLIER):
                tips = advice.FOR_SLOW_HOST
        if (stage := self.imbalance.stage) and stage.ranks == [rank]:
            evidence.append(
                f"it is all of stage {stage.number}, so a heavier stage would look the same"
            )
            tips = [*tips, f"if its stage is the heavier, {FOR_HEAVY_STAGE}"]
        relayed = Counter[int]()
        for wait in self.window.waits:
            relayed[wait.cause] += round(wait.direct_us - wait.wait_us)
        between = [each for each in lateness.victims if relayed[each] > 0.3 * lateness.late_us]
        if between:
            evidence.append(f"{rank_list(between)} came late elsewhere only from waiting for it")
        if self.window.steps and lateness.steps_late < lateness.steps:
            evidence.append(f"it was late in {lateness.steps_late} of {lateness.steps} steps")
        headline = (
            f"rank {rank}{host} holds up {rank_list(lateness.victims)} "
            f"by {self._each_step(lateness.held_us)}"
        )
        tips = [f"on rank {rank}, {tips[0]}", *tips[1:]]
        verdict = self._make("straggler", headline, evidence, lateness.saving_us, tips)
        return replace(verdict, ranks=[rank])

    def _idle_device(self, straggler: Straggler, lateness: Lateness) -> str | None:
        """A device that idles while the others wait for it is waiting for its own host."""
        ranks = {each.rank: each for each in self.window.ranks}
        own, others = ranks[straggler.rank], [ranks[rank].idle_us for rank in lateness.victims]
        on_device = any(each.name == KERNELS for each in straggler.doing)
        if self.window.device == "cpu" or on_device or own.idle_us is None or None in others:
            return None
        usual = median([time or 0.0 for time in others])
        if own.idle_us - usual < LEAST_SHARE * lateness.late_us:
            return None
        return (
            f"it has an idle device, which waits for its host: {micros(own.idle_us)} of "
            f"{micros(own.duration_us)}, against {micros(usual)} on the others"
        )

    def _heavy_stage(self) -> Verdict | None:
        stage, steps = self.imbalance.stage, max(len(self.window.steps), 1)
        if stage is None:
            return None
        lost = min(stage.lost_us, self._mean("exposed_wait_us"))
        if not self._matters(lost, THRESHOLDS.imbalance.least_stage_cost):
            return None
        own, usual = micros(stage.work_us / steps), micros(stage.others_us / steps)
        headline = (
            f"stage {stage.number}, {rank_list(stage.ranks)}, works {own} against {usual}; "
            f"costs {self._percent(lost)} of each step"
        )
        others = [each for each in self.window.ranks if each.rank not in stage.ranks]
        wait = median([each.exposed_wait_us or 0.0 for each in others])
        evidence = [f"the other stages wait {self._each_step(wait)} with nothing to compute"]
        if len(stage.ranks) > 1:
            evidence.append("all its ranks work about as long, so it is the heavier stage")
        verdict = self._make("uneven", headline, evidence, lost, [FOR_HEAVY_STAGE])
        return replace(verdict, cause="stage", ranks=stage.ranks)

    def _on_slow_link(self, lateness: Lateness) -> bool:
        lost = [time for pair, time in self.slow_links.items() if lateness.rank in pair]
        lost += [
            self.slow_groups[group.name]
            for group in self.window.groups
            if group.slow and lateness.rank in group.ranks
        ]
        return sum(lost) > 0.5 * lateness.late_us

    def _slow_link(self) -> Verdict | None:
        slow = (link for link in self.window.links if link.slow and link.kind == "measured")
        measured = {(link.source, link.target): link.gbps for link in slow}
        found = [
            (self.slow_links[a, b], f"the link from rank {a} to rank {b}", speed)
            for (a, b), speed in measured.items()
        ] + [
            (self.slow_groups[g.name], f"group {g.name} ({rank_list(g.ranks)})", g.bus_gbps)
            for g in self.window.groups
            if g.slow
        ]
        found.sort(key=lambda each: -each[0])
        if not found or not self._matters(found[0][0], SLOW_LINK_SHARE):
            return None
        evidence = [
            f"{name} moves {speed or 0:.3g} GB/s, and takes {self._each_step(lost)} longer than "
            "others take for the same messages"
            for lost, name, speed in found[:3]
        ]
        headline = f"{found[0][1]} is slow"
        return self._make("slow_link", headline, evidence, found[0][0], advice.FOR_SLOW_LINK)

    def _matters(self, time: float, share: float) -> bool:
        least = LEAST_LATENESS_ON_HOST_US if self.window.device == "cpu" else 0
        return self._share(time) >= share and time > least * max(len(self.window.steps), 1)

    def _uneven(self) -> Verdict | None:
        wait = self._mean("exposed_wait_us")
        if not self._matters(wait, UNEVEN_SHARE):
            return None
        ranks = sorted(self.window.ranks, key=lambda rank: -(rank.caused_wait_us or 0))
        total = sum(rank.caused_wait_us or 0 for rank in ranks)
        shares = [(rank.rank, 100 * (rank.caused_wait_us or 0) / total) for rank in ranks[:4]]
        causes = ", ".join(f"rank {rank} {share:.0f}%" for rank, share in shares if share >= 1)
        evidence = [f"a rank waits {self._each_step(wait)} with nothing to compute"]
        evidence += [f"the main causes: {causes}"] if causes else []
        evidence += self._slow_host()
        if (turns := min(self.imbalance.turns_us, wait)) > wait / 2:
            headline = (
                "ranks take turns, as their work differs from step to step; "
                f"costs {self._percent(turns)} of each step"
            )
            tips = [FOR_TURNS, advice.FOR_UNEVEN[1]]
            return replace(self._make("uneven", headline, evidence, turns, tips), cause="turns")
        share = self._percent(wait)
        if (stages := self.imbalance.stages) > 1:
            headline = (
                f"the pipeline's {stages} stages wait for each other {share} of the time, "
                "bubbles included, but no one rank stands out"
            )
            return self._make("uneven", headline, evidence, wait, [FOR_BUBBLES, *advice.FOR_UNEVEN])
        headline = f"ranks wait for each other {share} of the time, but no one rank stands out"
        return self._make("uneven", headline, evidence, wait, advice.FOR_UNEVEN)

    def _slow_host(self) -> list[str]:
        ranks, caused = self.window.ranks, Counter[str | None]()
        for rank in ranks:
            caused[rank.host] += round(rank.caused_wait_us or 0)
        (host, time), total = caused.most_common(1)[0], caused.total()
        if host is None or len(caused) < 2 or time < 0.8 * total or not total:
            return []
        there = rank_list(rank.rank for rank in ranks if rank.host == host)
        return [f"host {host} ({there}) causes {100 * time / total:.0f}% of the waiting"]

    def _communication(self) -> Verdict | None:
        transfer = self._mean("exposed_transfer_us")
        if self._share(transfer) < COMMUNICATION_SHARE:
            return None
        top = max(self.window.operations, key=lambda each: each.transfer_us or 0)
        size = f", {byte_size(top.bytes / top.calls)} each" if top.bytes else ""
        speed = f", at {top.bus_gbps:.3g} GB/s of bus bandwidth" if top.bus_gbps else ""
        evidence = [
            f"most goes to {top.operation} in group {top.group}: {top.calls} calls{size}{speed}",
            f"{self._mean('overlap_pct'):.0f}% of communication runs beside compute",
        ]
        bound = "up to " if self.window.transfer_is_upper_bound else ""
        headline = (
            f"transfers that no compute hides take {bound}{self._percent(transfer)} of the time"
        )
        tips = [*filter(None, [advice.FOR_OPERATION.get(top.operation)]), *advice.FOR_COMMUNICATION]
        return self._make("communication", headline, evidence, transfer, tips)

    def _idle(self) -> Verdict | None:
        phases = [time.summary.phases for time in self.times.values()]
        data = median([length(each["data"]) if "data" in each else 0 for each in phases])
        on_gpu = self.window.device != "cpu"
        # On a CPU, the time between operators is Python at work: only data loading is idle time.
        idle = self._mean("idle_us") if on_gpu else data
        if not self._matters(idle, IDLE_SHARE):
            return None
        loading = [f"loading data takes {self._each_step(data)}"] if data >= idle / 2 else []
        if not on_gpu:
            headline = f"ranks wait for data {self._percent(idle)} of the time"
            return self._make("idle", headline, loading, idle, [advice.LOADER])
        evidence = [f"for {self._each_step(idle)} it neither computes nor communicates", *loading]
        tips = [advice.LOADER] if loading else advice.FOR_IDLE
        headline = f"the {self.window.device.upper()} is idle {self._percent(idle)} of the time"
        return self._make("idle", headline, evidence, idle, tips)

    def _unknown(self, otherwise: Verdict | None) -> Verdict | None:
        window = self.window
        if otherwise and otherwise.kind == "communication" and (doubt := self._doubt(otherwise)):
            return doubt
        if any(rank.matched for rank in window.ranks):
            return None
        if window.device == "unknown":
            headline = "this trace is of a device whose work stepwatch cannot read"
            return Verdict(kind="unknown", headline=headline, evidence=["only its host was read"])
        if any(rank.collectives for rank in window.ranks) and window.world_size > 1:
            headline = "waiting can't be told from transfer: no collective is in two of the traces"
            evidence = [
                f"communication takes {self._percent(self._mean('comm_us'))} of the time, and "
                f"{self._percent(self._mean('exposed_us'))} with no compute beside it"
            ]
        elif reasons := [why for t in self.times.values() if (why := t.summary.unrecognised)]:
            headline, evidence = "communication could not be measured", [printable(reasons[0])]
        elif window.world_size > 1:
            headline = f"no collective was recognised, though the job has {window.world_size} ranks"
            evidence = ["the steps had none, or this trace format names them in another way"]
        else:
            return None
        if otherwise:
            evidence.append(otherwise.headline)
        tips = otherwise.advice if otherwise else []
        return Verdict(kind="unknown", headline=headline, evidence=evidence, advice=tips)

    def _doubt(self, otherwise: Verdict) -> Verdict | None:
        """Lost events, or messages that take far too long, can put most transfer in doubt."""
        split = self.split
        half = split.transfer[split.ranks > 1].sum() / 2
        if split.transfer[split.partial].sum() > half and (unseen := split.lacking()):
            ranks, share = rank_list(unseen), self._percent(self._mean("exposed_transfer_us"))
            headline = f"waiting can't be told from transfer: events are missing on {ranks}"
            evidence = f"{share} of the time goes to transfers, or to waiting for {ranks}"
            tips = ["record another window, or copy the traces again if they were cut off"]
        elif split.transfer[split.collective[split.calls.lingers]].sum() > half:
            headline = "a slow link can't be told from untraced work between irecv and wait()"
            evidence = otherwise.headline
            tips = [advice.FOR_SLOW_LINK[0], "name that work with record_function"]
        else:
            return None
        return Verdict(kind="unknown", headline=headline, evidence=[evidence], advice=tips)

    def _healthy(self) -> Verdict:
        if not any(rank.matched for rank in self.window.ranks):
            return Verdict(kind="healthy", headline="one process, with no other rank to wait for")
        return Verdict(
            kind="healthy",
            headline="no rank holds the others up",
            evidence=[
                f"with no compute beside it, waiting takes "
                f"{self._percent(self._mean('exposed_wait_us'))} of the time and transfer "
                f"{self._percent(self._mean('exposed_transfer_us'))}"
            ],
        )
