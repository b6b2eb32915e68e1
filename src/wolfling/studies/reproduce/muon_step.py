"""The time of Muon's step, against torch's and against the usual steps in float32."""

from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

import wolfling as wf
from wolfling.lab import timing
from wolfling.lab.report import Row, Section

STACKS = [(6, 128, 512), (2, 256, 2304), (3, 128, 128), (24, 32, 96)]
"""How many matrices, and their shape."""
ROUNDS = 3


def step_section(device: str) -> Section:
    """Time all three on each of `STACKS`, interleaved."""
    text = (
        "The last two columns are multiples of wf.Muon's time. torch's always multiplies in "
        "bfloat16, so the last shows what it would take in float32."
    )
    return Section("Muon's step", text, [_row(*stack, device) for stack in STACKS])


def _row(count: int, rows: int, columns: int, device: str) -> Row:
    params = [nn.Parameter(torch.randn(rows, columns, device=device)) for _ in range(count)]
    for param in params:
        param.grad = torch.randn_like(param)
    steps: list[Callable[[], object]] = [
        wf.Muon(params).step,
        torch.optim.Muon(params).step,
        partial(_float32_step, params, [torch.zeros_like(param) for param in params]),
    ]
    trials = [partial(timing.seconds, step, device) for step in steps]
    ours, *others = timing.interleave(trials, ROUNDS)
    theirs, plain = (median(a / b for a, b in zip(one, ours, strict=True)) for one in others)
    return {
        "matrices": f"{count} of {rows} × {columns}",
        "wf.Muon (ms)": 1e3 * median(ours),
        "torch.optim.Muon": theirs,
        "a loop in float32": plain,
    }


@torch.no_grad()
def _float32_step(params: list[nn.Parameter], momenta: list[Tensor]) -> None:
    for param, momentum in zip(params, momenta, strict=True):
        assert param.grad is not None
        x = param.grad.lerp(momentum.lerp_(param.grad, 0.05), 0.95)
        x /= x.norm()
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(
                x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
            )
        param.mul_(1 - 1e-4).sub_(x, alpha=1e-3)
