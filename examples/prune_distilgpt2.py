"""Fine-tune distilgpt2 briefly on Penn Treebank, then prune its transformer blocks.

It needs `transformers` and the `lab` extra:

    python examples/prune_distilgpt2.py DIR --method ball --lr 3e-3
"""

from pathlib import Path
from typing import Literal

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import wolfling as wf
from wolfling.lab.compression.gradual import GradualPruning

MODEL = "distilbert/distilgpt2"
ROWS, LENGTH = 2, 64


def batches(path: Path, count: int) -> torch.Tensor:
    """Return batches of tokens from random places in the start of a text."""
    text = path.read_text(encoding="utf-8")[:1_000_000]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    windows = tokens.input_ids[0].unfold(0, LENGTH, LENGTH)
    return windows[torch.randint(len(windows), (count, ROWS))]


def main(
    data: Path,
    method: Literal["ball", "gradual", "adam"] = "ball",
    sparsity: float = 0.7,
    lr: float = 3e-3,
    scale: float = 1.0,
    steps: int = 80,
    seed: int = 0,
) -> None:
    """Print the validation loss at the start, after one step, at the end and after pruning."""
    torch.manual_seed(0)
    held_out = batches(data / "ptb.valid.txt", 12)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False).eval()
    blocks = model.transformer.h.requires_grad_()

    @torch.no_grad()
    def show(moment: str) -> None:
        losses = [model(tokens, labels=tokens).loss for tokens in held_out]
        print(f"{moment}: {torch.stack(losses).mean():.3f}", flush=True)

    if method == "ball":
        groups = wf.sparse_groups(blocks, sparsity, lr=lr, scale=scale, ramp=steps // 2)
        optimizer = wf.Adam(groups, lr=lr)
    elif method == "gradual":
        optimizer = GradualPruning(blocks, "weight", sparsity, steps, lr)
    else:
        optimizer = wf.Adam(blocks.parameters(), lr=lr)
    warm_up = max(1, steps // 4)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min((t + 1) / warm_up, 1) ** 2 * (1 - t / steps)
    )

    show("pretrained")
    for step, tokens in enumerate(batches(data / "ptb.train.txt", steps)):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        schedule.step()
        if step == 0:
            show("after one step")
    show("fine-tuned")
    model.transformer.h = wf.prune(blocks, sparsity)
    show("pruned")


if __name__ == "__main__":
    typer.run(main)
