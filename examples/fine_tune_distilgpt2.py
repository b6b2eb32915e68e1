"""Fine-tune distilgpt2 on Penn Treebank under `Trainer`, with FWAdaBound or with int8 state.

It needs `transformers`, `accelerate` and the `lab` extra:

    python examples/fine_tune_distilgpt2.py DIR --optimizer FWAdaBound --lr 1e-2 --state int8
"""

import tempfile
from pathlib import Path
from typing import Literal

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import wolfling as wf

MODEL = "distilbert/distilgpt2"


def windows(path: Path, count: int) -> list[dict[str, torch.Tensor]]:
    """Return the first runs of 64 tokens of a text."""
    text = path.read_text(encoding="utf-8")[:1_000_000]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    rows = tokens.input_ids[0].unfold(0, 64, 64)[:count]
    return [{"input_ids": row, "labels": row} for row in rows]


def main(
    data: Path,
    optimizer: Literal["AdamW", "FWAdaBound"] = "AdamW",
    lr: float = 1e-4,
    state: Literal["float32", "bfloat16", "int8"] = "float32",
    steps: int = 40,
    seed: int = 0,
) -> None:
    """Print the validation loss before and after, and the size of the optimizer's state."""
    options = {"lr": lr, "state_dtype": getattr(torch, state)}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            warmup_steps=steps // 10,
            per_device_train_batch_size=2,
            save_strategy="no",
            seed=seed,
            report_to="none",
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(MODEL),
            arguments,
            train_dataset=windows(data / "ptb.train.txt", 3000),
            eval_dataset=windows(data / "ptb.valid.txt", 24),
            optimizer_cls_and_kwargs=(getattr(wf, optimizer), options),
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print(f"loss {before:.3f} to {after:.3f}, {wf.state_bytes(trainer.optimizer):,} bytes of state")


if __name__ == "__main__":
    typer.run(main)
