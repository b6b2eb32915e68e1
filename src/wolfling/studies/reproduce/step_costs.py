"""The first paper's costs: a step's time beside its gradient's, and the size of the state."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median

import torch

import wolfling as wf
from wolfling.lab.contenders import MakeOptimizer, build_optimizer
from wolfling.lab.dry_run import DryRun
from wolfling.lab.store import Store
from wolfling.lab.task import Task
from wolfling.lab.timing import clock

GRADIENT = "gradient"


def step_costs(task: Task, store: Store, device: str) -> dict[str, float]:
    """Return the milliseconds of one gradient, and of each optimizer's step on each set."""
    dry_run = DryRun(task, device)
    model = dry_run.model
    inputs, targets = (tensor.to(device) for tensor in next(iter(task.train)))

    def milliseconds(work: Callable[[], object]) -> float:
        """Take the median of as many calls as fit in a second, but of one at least."""
        ticks = [clock(device)]
        while ticks[-1] - ticks[0] < 1 and len(ticks) <= 20:
            work()
            ticks.append(clock(device))
        return 1e3 * median(end - start for start, end in pairwise(ticks))

    def measure() -> dict[str, float]:
        costs = {GRADIENT: milliseconds(lambda: task.loss(model(inputs), targets).backward())}
        for name, make_optimizer in _optimizers().items():
            model.load_state_dict(dry_run.start)
            optimizer = build_optimizer(make_optimizer, model)
            optimizer.step()
            costs[name] = milliseconds(optimizer.step)
        return costs

    return store.remember({"step costs": dry_run.settings}, measure, dict)


def _optimizers() -> dict[str, MakeOptimizer]:
    """The nuclear ball is half the size of each matrix, so that it always binds."""
    box, ball = wf.Box(), wf.NuclearBall(scale=0.5)
    return {
        "box, OGD": partial(wf.SGD, constraint=box, method="project"),
        "box, Adam": partial(wf.Adam, constraint=box, method="project"),
        "box, AdaBound": partial(wf.AdaBound, constraint=box, method="project"),
        "box, FWAdaBound": partial(wf.FWAdaBound, constraint=box),
        "nuclear, AdaBound": partial(
            wf.AdaBound, constraint=ball, method="project", metric="euclidean"
        ),
        "nuclear, FWAdaBound": partial(wf.FWAdaBound, constraint=ball),
        "SpectralFWAdaBound": wf.SpectralFWAdaBound,
    }


def state_sizes(task: Task) -> dict[str, float]:
    """Return the bytes of state that each optimizer keeps for a weight."""
    model, sizes = task.model(), {}
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    weights = sum(param.numel() for param in model.parameters())
    optimizers: dict[str, MakeOptimizer] = {
        "AdaBound": wf.AdaBound,
        "FWAdaBound": wf.FWAdaBound,
        "SpectralFWAdaBound": wf.SpectralFWAdaBound,
        "the same in int8": partial(wf.SpectralFWAdaBound, state_dtype=torch.int8),
    }
    for name, make_optimizer in optimizers.items():
        optimizer = build_optimizer(make_optimizer, model)
        for group in optimizer.param_groups:
            group["lr"] = 0.0  # Such a step allocates all the state, and calls no oracle.
        optimizer.step()
        sizes[name] = wf.state_bytes(optimizer) / weights
    return sizes
