"""Training loops that are harder on an optimizer than the same step again and again.

Each is a generator. It builds its optimizer with `make`, prepares a step, and yields the work that
is to be timed. Its docstring describes it in the report.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import count, cycle
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import wolfling as wf

Make = Callable[[Sequence[Any]], Optimizer]
Steps = Iterator[Callable[[], object]]


class Parameters:
    """Parameters whose gradients are other tensors on every step, as after `zero_grad()`."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], kind: type = nn.Parameter) -> None:
        self.params = [kind(0.05 * torch.randn(shape)) for shape in shapes]
        self._turns = cycle([[0.01 * torch.randn(shape) for shape in shapes] for _ in range(2)])

    def give_gradients(self, to: Callable[[int], object] = lambda index: True) -> None:
        for index, (param, grad) in enumerate(zip(self.params, next(self._turns), strict=True)):
            param.grad = grad if to(index) else None


def _squares(number: int) -> list[tuple[int, ...]]:
    return [(64, 64)] * number


_BLOCK = [(128, 128), (128,)] * 4 + [(512, 128), (512,), (128, 512)] + [(128,)] * 5
"""The shapes of a transformer block of width 128."""


def steady(make: Make) -> Steps:
    """400 tensors of 64 × 64, each with a gradient on every step."""
    return _with_gradients(make, Parameters(_squares(400)), lambda step: lambda index: True)


def random_half(make: Make) -> Steps:
    """400 tensors of 64 × 64. On each step a random half has gradients, as experts do."""
    draw = random.Random(0).random
    return _with_gradients(make, Parameters(_squares(400)), lambda step: lambda index: draw() < 0.5)


def coming_and_going(make: Make) -> Steps:
    """400 tensors of 64 × 64. One has a gradient on every other step."""
    return _with_gradients(make, Parameters(_squares(400)), lambda step: lambda i: i or step % 2)


def stochastic_depth(make: Make) -> Steps:
    """24 transformer blocks of width 128. Each is skipped on a fifth of the steps."""
    draw = random.Random(0).random

    def runs(step: int) -> Callable[[int], object]:
        blocks = [draw() > 0.2 for _ in range(24)]
        return lambda index: blocks[index // len(_BLOCK)]

    return _with_gradients(make, Parameters(_BLOCK * 24), runs)


def subclass(make: Make) -> Steps:
    """400 tensors of 64 × 64 whose type is a subclass of Parameter."""
    kind = type("Tagged", (nn.Parameter,), {})
    return _with_gradients(make, Parameters(_squares(400), kind), lambda step: lambda index: True)


def _with_gradients(
    make: Make, parameters: Parameters, which: Callable[[int], Callable[[int], object]]
) -> Steps:
    optimizer = make(parameters.params)
    for step in count():
        parameters.give_gradients(which(step))
        yield optimizer.step


def replaced_data(make: Make) -> Steps:
    """200 tensors of 64 × 64. Before each step, one has its p.data replaced."""
    parameters = Parameters(_squares(200))
    optimizer = make(parameters.params)
    for param in cycle(parameters.params):
        param.data = param.data.clone()
        parameters.give_gradients()
        yield optimizer.step


def transposed_gradients(make: Make) -> Steps:
    """400 tensors of 64 × 64 whose gradients are transposed in memory."""
    parameters = Parameters(_squares(400))
    optimizer = make(parameters.params)
    while True:
        parameters.give_gradients()
        for param in parameters.params:
            param.grad = param.grad.T
        yield optimizer.step


def scheduled_groups(make: Make) -> Steps:
    """2,000 groups of one 16 × 16 tensor, whose rates a scheduler changes on every step."""
    parameters = Parameters([(16, 16)] * 2000)
    return _scheduled(make([{"params": [param]} for param in parameters.params]), parameters)


def layer_wise_rates(make: Make) -> Steps:
    """24 transformer blocks of width 128, in 48 scheduled groups with their own rate and decay."""
    parameters, size = Parameters(_BLOCK * 24), len(_BLOCK)
    groups = [
        {
            "params": [p for p in parameters.params[depth * size :][:size] if p.dim() == dims],
            "lr": 1e-3 * 0.9**depth,
            "weight_decay": decay,
        }
        for depth in range(24)
        for dims, decay in ((2, 0.05), (1, 0.0))
    ]
    return _scheduled(make(groups), parameters)


def _scheduled(optimizer: Optimizer, parameters: Parameters) -> Steps:
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    while True:
        parameters.give_gradients()
        yield optimizer.step
        scheduler.step()


def sharpness_aware(make: Make) -> Steps:
    """SAM on 400 tensors of 64 × 64: every p.data is saved, perturbed and put back."""
    parameters = Parameters(_squares(400))
    optimizer = make(parameters.params)
    while True:
        parameters.give_gradients()
        for param in parameters.params:
            saved = param.data.clone()
            param.data.add_(param.grad, alpha=0.05)
            param.data = saved
        parameters.give_gradients()
        yield optimizer.step


def progressive_unfreezing(make: Make) -> Steps:
    """12 transformer blocks of width 128. Every fourth step, add_param_group adds the next."""
    parameters, size = Parameters(_BLOCK * 12), len(_BLOCK)
    while True:
        optimizer = make(parameters.params[:size])
        for step in range(48):
            if step and step % 4 == 0:
                optimizer.add_param_group({"params": parameters.params[step // 4 * size :][:size]})
            parameters.give_gradients()
            yield optimizer.step


def sparse_embedding(make: Make) -> Steps:
    """A sparse Embedding(500_000, 64), of which each step reads 256 rows."""
    table = nn.Embedding.from_pretrained(torch.zeros(500_000, 64), freeze=False, sparse=True)
    optimizer = make([table.weight])
    while True:
        table.zero_grad()
        table(torch.randint(500_000, (256,))).sub(1).square().sum().backward()
        yield optimizer.step


def first_step(make: Make) -> Steps:
    """The first step of a new optimizer on 50,000 tensors of 8 entries, with kernels compiled."""
    parameters = Parameters([(8,)] * 50_000)
    parameters.give_gradients()
    while True:
        yield make(parameters.params).step


def stepping_in_backward(make: Make) -> Steps:
    """A whole iteration of MiniLM's layers on 64 tokens. Only wolfling steps during backward."""
    model = nn.Sequential(*(nn.TransformerEncoderLayer(384, 12, 1536, 0.0) for _ in range(6)))
    optimizer, inputs = make(list(model.parameters())), torch.randn(32, 2, 384)
    if isinstance(optimizer, wf.Optimizer):
        wf.step_in_backward(optimizer)

    def iteration() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()

    while True:
        yield iteration
