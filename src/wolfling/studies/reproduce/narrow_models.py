"""Does removing channels make a model small and fast, and at what cost in accuracy?"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import wolfling as wf
from wolfling.compress.pruned_file import encode
from wolfling.lab.contenders import Contender
from wolfling.lab.report import Row, Section
from wolfling.lab.task import Task
from wolfling.studies.bench import onnx_runtime
from wolfling.studies.bench.tables import time_across_pools
from wolfling.studies.reproduce.study import ADAMW, WEIGHT_DECAY, Study
from wolfling.studies.reproduce.torch_pruning import TorchPruning

ROUNDS = 9


@dataclass(frozen=True)
class Case:
    """A task's level, its rates from the task's weights and from random ones, and timed inputs."""

    level: float
    rates: list[float]
    fresh_rates: list[float]
    inputs: list[Callable[[], Tensor]]


CASES = {
    "mobilenet": Case(
        0.75, [1e-2, 2e-2], [1e-2, 2e-2], [partial(torch.randn, n, 1, 28, 28) for n in (1, 64)]
    ),
    "minilm": Case(
        0.6,
        [1e-4, 2e-4],
        [2e-4, 4e-4],
        [partial(torch.randint, 999, 9999, s) for s in ((1, 128), (16, 20))],
    ),
}


def run_accuracy(study: Study, task: Task, case: Case) -> None:
    """Train dense, by each way of removing channels, and narrow from the start."""
    example = next(iter(task.test))[0][:2]
    options = {"lr": case.rates, "weight_decay": WEIGHT_DECAY}
    removers: dict[str, Callable[..., Optimizer]] = {
        "Sparsity by channels": _sparsity,
        "Torch-Pruning": TorchPruning,
    }
    contenders = [
        Contender(name, partial(make, example=example, level=case.level), options)
        for name, make in removers.items()
    ]
    study.compare(
        task, [*contenders, ADAMW.at(lr=case.rates)], f"{case.level:.0%} of each group is removed."
    )
    narrow = partial(_fresh_narrow, task.model, example, case.level)
    task = replace(task, model=narrow, name=f"{task.name}, narrow")
    study.compare(task, [ADAMW.at(lr=case.fresh_rates)], "The same widths, from random weights.")


def _sparsity(
    model: nn.Module,
    example: Tensor,
    level: float,
    total_steps: int,
    lr: float,
    weight_decay: float,
) -> Optimizer:
    sparsity = wf.Sparsity(level, total_steps, by=wf.channels(model, example))
    return wf.AdamW(model, lr, weight_decay=weight_decay, sparsity=sparsity)


def _narrow(model: nn.Module, example: Tensor, level: float) -> nn.Module:
    return wf.shrink(wf.prune(model, level, by="filter", data=[example], refit=False), example)


def _fresh_narrow(build: Callable[[], nn.Module], example: Tensor, level: float) -> nn.Module:
    model = _narrow(build(), example, level)
    for layer in model.modules():
        if any(weight.requires_grad for weight in layer.parameters(recurse=False)):
            getattr(layer, "reset_parameters", list)()
    return model


@torch.no_grad()
def run_speed(study: Study, task: Task, case: Case) -> None:
    """Weigh and time the model before and after `shrink`. Neither depends on its training."""
    wide = task.model().eval()
    small = _narrow(wide, next(iter(task.test))[0], case.level)
    rows: list[Row] = []
    for make in case.inputs:
        x = make()
        files = [onnx_runtime.export(model, x) for model in (wide, small)]
        sizes = {kind: [len(file[kind]) for file in files] for kind in files[0]}
        runs: dict[str, list[Callable[[], object]]] = {
            "torch": [partial(model, x) for model in (wide, small)]
        }
        runs |= {kind: [onnx_runtime.runner(file[kind], x) for file in files] for kind in sizes}
        for kind, pair in runs.items():
            work = dict(zip(("dense", "shrunk"), pair, strict=True))
            before, after = time_across_pools(
                work, ROUNDS, () if kind == "torch" else work
            ).values()
            ratios = sorted(old / new for old, new in zip(before, after, strict=True))
            dense_bytes, shrunk_bytes = sizes.get(kind, ("", ""))
            rows.append(
                {
                    "input": "×".join(map(str, x.shape)),
                    "runtime": kind if kind == "torch" else f"ONNX Runtime {kind}",
                    "dense (ms)": 1e3 * median(before),
                    "shrunk (ms)": 1e3 * median(after),
                    "speed-up": f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
                    "dense (bytes)": dense_bytes,
                    "shrunk (bytes)": shrunk_bytes,
                }
            )
    saved = [len(encode(model)) for model in (wide, small)]
    text = (
        f"Threads: {torch.get_num_threads()}. The median and range of {ROUNDS} interleaved rounds. "
        f"save_pruned writes {saved[0]:,} bytes before and {saved[1]:,} after."
    )
    study.sections.append(Section(f"{task.name}: size and speed", text, rows))
    study.settings["speed"] = {"task": task.name, "threads": torch.get_num_threads()}
