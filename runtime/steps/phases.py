"""The names of what a rank can be doing. Each has a usual time of its own."""

DATA = "data"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
OTHER = "other"
STEP_PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER)
WAITING = "waiting for other ranks"  # No phase, but the part of each that totals show apart.
UNFINISHED = "unfinished step"  # Nor this: in totals, the step in which a run failed.
WARM_UP = "warm-up"  # Nor this: what the first steps took beyond the later ones.

SETUP = "setup"
SANITY_CHECK = "sanity check"
EPOCH_START = "epoch start"
EPOCH_END = "epoch end"
VALIDATION_START = "validation start"
VALIDATION = "validation"
VALIDATION_END = "validation end"
TEST = "test"
PREDICT = "predict"
CHECKPOINT = "checkpoint"
PROFILER = "profiler"
ENDING = "ending"
TRAINING_START = "training start"
LOADER_RELOAD = "loader reload"
NESTED_RUN = "nested run"
REPLAY = "resume replay"
# A name in brackets gives a variant of a phase its own usual time. It is counted with the phase.
FIRST_FETCH = "data (epoch start)"
OURS = (PROFILER, REPLAY, CHECKPOINT)  # Sections that are not of the user's naming.


def is_regular(phase: str) -> bool:
    """Steps and evaluation batches take about their usual time. All other phases vary too much."""
    name, _, variant = phase.partition(" (")
    is_batch = name in (VALIDATION, TEST, PREDICT) and not variant.startswith("start")
    return is_batch or phase in STEP_PHASES
