"""Interleaved timing, so that whatever else the machine does falls on every entrant alike."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from time import perf_counter

import torch
from torch import nn

import wolfling as wf
from wolfling.lab import models
from wolfling.lab.bench.entrants import Entrant
from wolfling.lab.bench.shapes import shapes_of

Trial = Callable[[], float]
"""Does some work, and returns the seconds that the part to be measured took."""

_TURN = 0.02  # Seconds that each trial is repeated for in a round.
_BATCHES = {"lenet5": (50, 1, 28, 28), "densenet121": (2, 3, 32, 32), "resnet34": (2, 3, 32, 32)}
TRAINABLE = tuple(_BATCHES)


@dataclass(frozen=True)
class Runner:
    """An optimizer that has taken its first step.

    Attributes:
        first: Seconds that the first step took, compilation included.
        state: Bytes of state per weight.
        traffic: The fewest bytes that a step must read and write.
    """

    trial: Trial
    first: float
    state: float
    traffic: int


def start(entrant: Entrant, model: str, in_loop: bool) -> Runner:
    """Set an entrant up, on its own or behind a real backward pass that makes new gradients."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        params, prepare = _training(model) if in_loop else _alone(model)
    optimizer = entrant.build(params)

    def trial() -> float:
        prepare()
        began = perf_counter()
        optimizer.step()
        return perf_counter() - began

    first, state = trial(), wf.state_bytes(optimizer)
    weights = sum(param.numel() for param in params)
    return Runner(trial, first, state / weights, 12 * weights + 2 * state)


def bandwidth_probe() -> Runner:
    """`a.add_(b)` on tensors far larger than any cache."""
    a, b = torch.ones(2**26), torch.ones(2**26)

    def trial() -> float:
        began = perf_counter()
        a.add_(b)
        return perf_counter() - began

    return Runner(trial, trial(), 0, 3 * a.nbytes)


def interleave(trials: list[Trial], rounds: int) -> list[list[float]]:
    """Return each trial's median time in each round. Every round takes them in a new order."""
    times: list[list[float]] = [[] for _ in trials]
    for number in range(-1, rounds):  # The first round warms up.
        for index in random.Random(number).sample(range(len(trials)), len(trials)):
            end, turn = perf_counter() + _TURN, [trials[index]()]
            while perf_counter() < end:
                turn.append(trials[index]())
            times[index].append(statistics.median(turn))
    return [turns[1:] for turns in times]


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
    generator = torch.Generator().manual_seed(0)

    def prepare() -> None:
        network.zero_grad()
        labels = torch.randint(10, shape[:1], generator=generator)
        outputs = network(torch.randn(shape, generator=generator))
        nn.functional.cross_entropy(outputs, labels).backward()

    return list(network.parameters()), prepare
