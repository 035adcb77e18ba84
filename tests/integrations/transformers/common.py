from tests.support.needs import need_module

need_module("transformers")
need_module("accelerate")

import torch  # noqa: E402
import transformers  # noqa: E402

from stepwatch.integrations import transformers as adapter  # noqa: E402

__all__ = ["Hooks", "Rows", "Stream", "adapter", "tiny_trainer"]
ROW = {"input_ids": torch.arange(4), "labels": torch.arange(4)}


class Rows(torch.utils.data.Dataset):
    def __init__(self, count, on_fetch=lambda: None):
        self.count, self.on_fetch = count, on_fetch

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.on_fetch()
        return ROW


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter([ROW] * self.count)


class Hooks(transformers.TrainerCallback):
    """`Hooks(on_step_end=f)` calls `f(state, control)`."""

    def __init__(self, **actions):
        for name, action in actions.items():
            setattr(
                self, name, lambda _, state, control, f=action, **__: f(state, control) and None
            )


def tiny_trainer(callbacks, train_dataset, eval_dataset=None, **options):
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    defaults = {
        "output_dir": "out",
        "num_train_epochs": 1,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "report_to": "none",
    }
    return transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(**{**defaults, **options}),
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        callbacks=callbacks,
    )
