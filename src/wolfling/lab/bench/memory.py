"""The peak memory of a whole process that trains a large MLP on a small batch."""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
from torch import nn

import wolfling as wf
from wolfling.lab import models
from wolfling.lab.bench.entrants import FUSED_ADAM, Build
from wolfling.lab.contenders import STATES
from wolfling.lab.report import Row, Section

WIDTH, DEPTH, BATCH = 2048, 24, 8


def memory_section(width: int = WIDTH) -> Section:
    """Train with each state type, with and without `step_in_backward`, each in a new process."""
    ways = {FUSED_ADAM.name: (FUSED_ADAM.build, False)}
    for label, dtype in STATES.items():
        build = partial(wf.Adam, state_dtype=dtype)
        ways[f"Adam, {label} state"] = build, False
        ways[f"Adam, {label} state, step_in_backward"] = build, True
    # A process that is spawned would start with its parent's peak.
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])  # Any optimizer imports the last.
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        peaks = {name: pool.submit(_train, width, *way).result() for name, way in ways.items()}
    rows: list[Row] = [
        {
            "optimizer": name,
            "peak MB": peak // 10**6,
            "% of fused Adam": 100 * peak / peaks[FUSED_ADAM.name],
        }
        for name, peak in peaks.items()
    ]
    text = (
        f"Resident memory above the idle process: {DEPTH} layers of {width:,}, with "
        f"{DEPTH * width * (width + 1):,} weights, at batch {BATCH}."
    )
    return Section("Peak memory", text, rows)


def _train(width: int, build: Build, early: bool) -> int:
    idle = _peak_bytes()
    model = models.mlp(*[width] * (DEPTH + 1))
    optimizer = build(list(model.parameters()))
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
