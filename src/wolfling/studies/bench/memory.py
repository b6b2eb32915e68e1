"""The suite `memory`: the peak of a whole process that trains an MLP on a small batch.

The idle process has not loaded the compiler, so its fixed memory counts against wolfling.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from torch import nn

import wolfling as wf
from wolfling._compat.optimizers import IMPORTED_BY_OPTIMIZERS
from wolfling.lab import models
from wolfling.lab.contenders import STATES, Contender
from wolfling.lab.report import Row
from wolfling.studies.bench.matchups import FUSED_ADAM, build
from wolfling.studies.bench.tables import Table

WIDTHS, DEPTH, BATCH = (128, 2048), 24, 8

Way = tuple[Contender, bool]
"""An optimizer, and whether it steps during the backward pass."""


def tables() -> dict[str, Table]:
    return {"Peak memory": lambda rounds: compare(ways())}


def ways() -> dict[str, Way]:
    found = {FUSED_ADAM.name: (FUSED_ADAM, False)}
    for label, dtype in STATES.items():
        adam = Contender(f"Adam, {label} state", wf.Adam, {"state_dtype": dtype})
        found |= {adam.name: (adam, False), f"{adam.name}, step_in_backward": (adam, True)}
    return found


def compare(ways: dict[str, Way], widths: tuple[int, int] = WIDTHS) -> tuple[str, list[Row]]:
    """Train a small and a large model in each way, each in a new process. The first is the peer."""
    # A process that is spawned would start with its parent's peak.
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, IMPORTED_BY_OPTIMIZERS])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        peaks = {
            name: [pool.submit(_train, width, *way).result() for width in widths]
            for name, way in ways.items()
        }
    sizes, peer = [DEPTH * width * (width + 1) for width in widths], next(iter(peaks.values()))
    rows: list[Row] = [
        {
            "optimizer": name,
            "small model, MB": own[0] // 10**6,
            "large model, MB": own[1] // 10**6,
            "large, % of fused Adam": 100 * own[1] / peer[1],
            "saves memory from, M weights": break_even(sizes, own, peer),
        }
        for name, own in peaks.items()
    ]
    text = (
        f"Resident memory above the idle process, the compiler's included, for {DEPTH} layers at "
        f"batch {BATCH}. The models have {sizes[0]:,} and {sizes[1]:,} weights. The last column is "
        "where the line through an optimizer's two peaks falls below fused Adam's."
    )
    return text, rows


def break_even(sizes: list[int], own: list[int], peer: list[int]) -> float | None:
    """Return the millions of weights from which `own` is lower, if it is at the larger size."""
    small, large = (mine - theirs for mine, theirs in zip(own, peer, strict=True))
    if large >= min(small, 0):
        return None
    return max(0.0, sizes[0] + (sizes[1] - sizes[0]) * small / (small - large)) / 1e6


def _train(width: int, contender: Contender, early: bool) -> int:
    idle = _peak_bytes()
    model = models.mlp(*[width] * (DEPTH + 1))
    optimizer = build(contender, model.parameters())
    if early and isinstance(optimizer, wf.Optimizer):
        wf.step_in_backward(optimizer)
    for inputs in torch.randn(3, BATCH, width):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
    return _peak_bytes() - idle


def _peak_bytes() -> int:
    import resource  # Windows lacks it.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
