"""The Hugging Face Trainer, on a tiny GPT-2 that needs no download. It also runs under torchrun."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from stepwatch.integrations.transformers import DistProfiler, TimeMonitor

config = GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (96, 8))]
arguments = TrainingArguments(
    output_dir="tiny-gpt2",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    eval_strategy="epoch",
    disable_tqdm=True,
    use_cpu=True,
    report_to="none",
)
Trainer(
    GPT2LMHeadModel(config),
    arguments,
    train_dataset=rows,
    eval_dataset=rows[:16],
    callbacks=[TimeMonitor(), DistProfiler()],
).train()
