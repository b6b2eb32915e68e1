"""Train a small GPT-2 under Hugging Face's `Trainer`, and resume it from a checkpoint."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import wolfling as wf


def train(folder: str, resume_from: str | None = None) -> Trainer:
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    counting = [(start + torch.arange(16)) % 32 for start in range(32)]
    arguments = TrainingArguments(
        folder,
        max_steps=20,
        warmup_steps=4,
        weight_decay=0.01,
        gradient_accumulation_steps=2,
        save_steps=10,
        logging_steps=5,
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in counting],
        # The one line that changes. The rate goes here: `learning_rate` is not passed on.
        optimizer_cls_and_kwargs=(wf.AdamW, {"lr": 1e-2, "state_dtype": torch.int8}),
    )
    trainer.train(resume_from)
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(folder)
        train(folder, resume_from=f"{folder}/checkpoint-10")
