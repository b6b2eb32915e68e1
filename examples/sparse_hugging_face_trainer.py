"""Train a small GPT-2 to 80% sparsity under Hugging Face's `Trainer`, and keep its best model."""

import math
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import wolfling as wf


def count_steps(examples: int, arguments: TrainingArguments) -> int:
    """Return the optimizer steps of the whole run, as `Trainer` counts them."""
    if arguments.max_steps > 0:
        return arguments.max_steps
    batches = math.ceil(examples / (arguments.train_batch_size * arguments.world_size))
    steps_per_epoch = math.ceil(batches / arguments.gradient_accumulation_steps)
    return math.ceil(steps_per_epoch * arguments.num_train_epochs)


def train(folder: str, resume_from: str | None = None) -> Trainer:
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 48, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    counting = [(start + torch.arange(16)) % 32 for start in range(40)]
    dataset = [{"input_ids": row, "labels": row} for row in counting]
    arguments = TrainingArguments(
        folder,
        num_train_epochs=8,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        eval_delay=4,  # In epochs. A model from the first half of the run is not sparse enough.
        dataloader_pin_memory=False,
        report_to="none",
    )
    sparsity = wf.Sparsity(0.8, count_steps(len(dataset), arguments))
    optimizer = wf.AdamW(model, lr=1e-2, weight_decay=0, sparsity=sparsity)
    trainer = Trainer(
        model,
        arguments,
        train_dataset=dataset,
        eval_dataset=dataset[:8],
        optimizers=(optimizer, None),  # Trainer still makes the schedule.
    )
    trainer.train(resume_from)
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        wf.summary(train(folder).model)
