"""Optimizers set up to have their steps timed."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle

import torch
from torch import nn

import wolfling as wf
from wolfling.lab import models
from wolfling.lab.bench.entrants import Entrant
from wolfling.lab.bench.shapes import shapes_of
from wolfling.lab.timing import Trial, seconds
from wolfling.lab.training import seed_generators

_BATCHES = {"lenet5": (50, 1, 28, 28), "densenet121": (2, 3, 32, 32), "resnet34": (2, 3, 32, 32)}
TRAINABLE = tuple(_BATCHES)


@dataclass(frozen=True)
class Runner:
    """An optimizer that has taken its first step.

    Attributes:
        first: Seconds that the first step took, compilation included.
        state: Bytes of state per weight.
        scratch: The most bytes per weight that torch holds for a step beyond its state.
        traffic: The bytes of reading the gradient, and reading and writing the weights and state.
    """

    trial: Trial
    first: float
    state: float
    scratch: float
    traffic: int


def start(entrant: Entrant, model: str, in_loop: bool, device: str) -> Runner:
    """Set an entrant up, on its own or behind a real backward pass that makes new gradients."""
    seed_generators(0)
    with torch.device(device):
        params, prepare = _training(model) if in_loop else _alone(model)
    optimizer = entrant.build(params)

    def trial() -> float:
        prepare()
        return seconds(optimizer.step, device)

    first, state = trial(), wf.state_bytes(optimizer)
    weights = sum(param.numel() for param in params)
    prepare()
    scratch = _peak_allocation(optimizer.step)
    return Runner(trial, first, state / weights, scratch / weights, 12 * weights + 2 * state)


def _peak_allocation(work: Callable[[], object]) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces itself.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def bandwidth_probe(device: str) -> Runner:
    """`a.add_(b)` on tensors far larger than any cache."""
    a, b = torch.ones(2, 2**26, device=device)
    trial = partial(seconds, partial(a.add_, b), device)
    return Runner(trial, trial(), 0, 0, 3 * a.nbytes)


def _alone(model: str) -> tuple[list[nn.Parameter], Callable[[], None]]:
    params = [nn.Parameter(0.05 * torch.randn(shape)) for shape in shapes_of(model)]
    # Under one constant gradient, all of Adam's moves would have the same size.
    noises = [0.01 * torch.randn(param.numel() + 32) for param in params]
    turns = cycle(
        [noise[start:][: p.numel()].view_as(p) for noise, p in zip(noises, params, strict=True)]
        for start in (0, 16, 32)
    )

    def prepare() -> None:
        for param, grad in zip(params, next(turns), strict=True):
            param.grad = grad

    return params, prepare


def _training(model: str) -> tuple[list[nn.Parameter], Callable[[], None]]:
    network, shape = getattr(models, model)(), _BATCHES[model]
    batches = cycle([(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(16)])

    def prepare() -> None:
        network.zero_grad()
        inputs, labels = next(batches)
        nn.functional.cross_entropy(network(inputs), labels).backward()

    return list(network.parameters()), prepare
