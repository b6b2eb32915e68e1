"""Fine-tune distilgpt2 briefly on Penn Treebank, so that its transformer blocks end up sparse.

It needs `transformers` and the `lab` extra. DIR holds ptb.train.txt and ptb.valid.txt:

    python examples/prune_distilgpt2.py DIR --sparsity 0.7 --steps 80
"""

from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import wolfling as wf

MODEL = "distilbert/distilgpt2"
ROWS, LENGTH = 2, 64


def batches(path: Path, count: int) -> torch.Tensor:
    """Return batches of tokens from random positions in the start of a text."""
    text = path.read_text(encoding="utf-8")[:1_000_000]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    windows = tokens.input_ids[0].unfold(0, LENGTH, LENGTH)
    return windows[torch.randint(len(windows), (count, ROWS))]


def main(data: Path, sparsity: float = 0.7, lr: float = 3e-4, steps: int = 80) -> None:
    """Print the validation loss before and after, and what is left of each tensor."""
    torch.manual_seed(0)
    held_out = batches(data / "ptb.valid.txt", 12)
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False).eval()
    blocks = model.transformer.h.requires_grad_()

    @torch.no_grad()
    def show(moment: str) -> None:
        losses = [model(tokens, labels=tokens).loss for tokens in held_out]
        print(f"{moment}: {torch.stack(losses).mean():.3f}", flush=True)

    optimizer = wf.AdamW(blocks.parameters(), lr=lr, sparsity=wf.Sparsity(sparsity, steps))
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)

    show("pretrained")
    for tokens in batches(data / "ptb.train.txt", steps):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        schedule.step()
    show("sparse")
    wf.summary(blocks)


if __name__ == "__main__":
    typer.run(main)
