import torch

from stepwatch.integrations.loop import ScheduledProfiler, track
from tests.callbacks.profiling import assert_only_training_was_recorded, only_outside_training


def test_validation_checkpoints_and_the_time_between_epochs_are_left_out(no_faults):
    with track(ScheduledProfiler(skip_first=0, warmup=1, active=3)) as run:
        for _ in range(2):
            for _ in run.train(range(2)):
                for _ in run.evaluate(range(2)):
                    only_outside_training()
                    break
                with run.checkpoint():
                    only_outside_training()
                torch.ones(2)
            only_outside_training()

    assert_only_training_was_recorded([1, 2, 3])
