"""The runs whose checkpoints are stored in `checkpoints/`. Commit 5410d0a ran this file."""

import copy
from pathlib import Path

import torch
from torch import nn

import wolfling as wf

FOLDER = Path(__file__).with_name("checkpoints")
RUNS = ("by-weight", "by-channel", "covered-norm")


def build(run):
    """Return a model and its optimizer."""
    torch.manual_seed(0)
    middle = nn.LayerNorm([4, 20]) if run == "covered-norm" else nn.Identity()
    model = nn.Sequential(nn.Linear(12, 20), middle, nn.Tanh(), nn.Linear(20, 8)).double()
    by = wf.channels(model, torch.randn(1, 4, 12).double()) if run == "by-channel" else "weight"
    sparsity = wf.Sparsity(0.7, 12, by=by, min_size=64)
    return model, wf.AdamW(model.parameters(), lr=0.02, ema=0.9, sparsity=sparsity)


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.arange(6 * 4 * 12).double().square().add(step).sin().view(6, 4, 12)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs[..., :8]).backward()
        optimizer.step()


def write(run):
    model, optimizer = build(run)
    train(model, optimizer, range(3))
    saved = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    train(model, optimizer, range(3, 8))
    torch.save(saved | {"later": model.state_dict()}, FOLDER / f"{run}.pt")
    if run == "by-channel":
        torch.save([model, optimizer], FOLDER / "pickled.pt")


if __name__ == "__main__":
    for name in RUNS:
        write(name)
