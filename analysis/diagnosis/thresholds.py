"""What each detector of a slow job takes for a finding. `benchmarks.replay` scores them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StragglerRules:
    """For a rank among its equals, and for a pipeline stage among the stages."""

    least_share: float = 0.12
    """How much longer than its equals it works, on average."""
    least_seconds: float = 0.0015
    least_steps_lost: float = 3.1
    """The whole lag, in steps of its equals. No step counts for more than one."""
    least_seconds_lost: float = 0.25
    chance: float = 1e-7
    """The most that noise may have of making any of the ranks look so."""
    least_chance_of_a_step: float = 3e-4
    """No single step is taken to be rarer than this."""
    least_noise: float = 0.02
    starved_patience_seconds: float = 120.0
    """On a busy machine any rank loses its CPU for a while. That is news only if it lasts."""
    time_slices_seconds: float = 0.0075
    """What a rank's loader workers may queue for a CPU, which is not measured."""
    steps_to_recover: int = 1000


@dataclass(frozen=True)
class ImbalanceRules:
    least_stage_cost: float = 0.05
    least_turns_cost: float = 0.12
    certain_turns_cost: float = 0.05
    """The cost must exceed this by `standard_errors`."""
    standard_errors: float = 3.0
    least_steps: int = 24
    least_seconds_lost: float = 0.5
    most_of_one_rank: float = 0.85
    """Ranks do not take turns if one of them causes more than this of the loss."""


@dataclass(frozen=True)
class PauseRules:
    least_cost: float = 0.10
    least_seconds_lost: float = 1.0
    least_steps: int = 30
    least_count: int = 3
    harmless_cost: float = 0.04
    chance: float = 1.5e-3
    """The most that pauses of `harmless_cost`, at random times, may have of bunching up so."""
    least_seconds: float = 0.01
    least_of_a_step: float = 0.25
    """A shorter wait for data is no spike."""
    least_of_a_step_unexplained: float = 1.0
    """The same outside of the loader and the model, where some steps have more to do by design."""


@dataclass(frozen=True)
class SlowdownRules:
    block_steps: int = 10
    block_seconds: float = 0.25
    least_blocks: int = 4
    above_noise: float = 4.0
    noisy_blocks: int = 24
    """Needed where the growth is under `above_noise` times the usual change from block to block."""
    least_seconds: float = 0.002
    slower: float = 1.25
    slower_seconds: float = 30.0
    much_slower: float = 1.8
    much_slower_seconds: float = 2.0
    most_paused_share: float = 0.25
    """If pauses and waits for a CPU on any rank make this much of it, it is left to their lines."""
    starved_patience_seconds: float = 120.0
    data_share: float = 0.5
    data_seconds: float = 2.0


@dataclass(frozen=True)
class Thresholds:
    straggler: StragglerRules = StragglerRules()
    imbalance: ImbalanceRules = ImbalanceRules()
    pauses: PauseRules = PauseRules()
    slowdown: SlowdownRules = SlowdownRules()


THRESHOLDS = Thresholds()
