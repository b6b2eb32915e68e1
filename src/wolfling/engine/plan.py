"""Decides how each tensor of a group is stepped, and notices when that no longer holds.

Making a plan checks everything and costs tens of microseconds a tensor. Keeping one costs a few
calls that each loop over all the tensors in C.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import is_

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from wolfling.engine import plain, storage
from wolfling.engine.cpu.launch import Launch, can_address
from wolfling.engine.member import Member, RefusedError
from wolfling.engine.program import Program
from wolfling.engine.recipe import Recipe

_address = Tensor.data_ptr


class Plan:
    """The step of some parameters under one recipe.

    Attributes:
        backends: The names of the back ends that it uses.
    """

    def __init__(
        self,
        recipe: Recipe,
        params: list[Tensor],
        states: list[storage.Stored],
        values: Sequence[float],
    ) -> None:
        self.recipe, self.params, self.states = recipe, params, states
        self.members = [Member(recipe, *pair) for pair in zip(params, states, strict=True)]
        options = recipe.options(values)
        for member in self.members:
            storage.conform(member.state, member.param, member.program, options)
        self.outside = [member for member in self.members if member.is_outside]
        self.coupled = [member for member in self.members if member.program.recipe.has_oracle]
        self.lr = recipe.variables.index("lr")

        fusable = [m for m in self.members if recipe.backend == "auto" and can_address(m)]
        self.overlapping = _overlapping(fusable)
        by_program: dict[Program, list[Member]] = defaultdict(list)
        for member in fusable:
            if member not in self.overlapping:
                by_program[member.program].append(member)
        self.launches = [
            (Launch(program, members), len(members)) for program, members in by_program.items()
        ]
        fused = dict.fromkeys(chain.from_iterable(by_program.values()))
        self.plain = [member for member in self.members if member not in fused]
        self.backends = {name for name, used in (("fused", fused), ("torch", self.plain)) if used}

        self.fused = [member.param for member in fused]
        self.addressed = self.fused + [
            value
            for member in fused
            for value in member.state.values()
            if isinstance(value, Tensor)
        ]
        self.addresses = list(map(_address, self.addressed))
        grads = [param.grad for param in self.fused]
        self.guards = TensorGuards(
            *self.addressed, *grads, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        self.grad_addresses = list(map(_address, grads))
        self.entries = self._entries()

    def holds(self, recipe: Recipe, params: list[Tensor], states: list[storage.Stored]) -> bool:
        """Tell whether this plan fits the next step, and if so take up its gradients."""
        if not (
            recipe is self.recipe
            and _same(params, self.params)
            and _same(states, self.states)
            and _same(self._entries(), self.entries)
        ):
            return False
        grads = [param.grad for param in self.fused]
        if not self.guards.check(*self.addressed, *grads):
            return False
        freed = self.grad_addresses.count(0)
        self.grad_addresses = list(map(_address, grads))
        return (
            self.grad_addresses.count(0) == freed
            and list(map(_address, self.addressed)) == self.addresses
            and all(map(self._stays_plain, self.plain))
        )

    def check(self, values: Sequence[float]) -> None:
        """Refuse numbers that a set would spread over a whole tensor, before anything changes."""
        suspects = [(member, member.param.grad, "gradient holds") for member in self.coupled]
        if self.outside and values[self.lr]:
            suspects += [(member, member.weight, "weights hold") for member in self.outside]
        if not suspects:
            return
        squares = [_sum_of_squares(tensor) for _, tensor, _ in suspects]
        on_host = torch.stack([square.to(squares[0].device) for square in squares]).tolist()
        for (member, _, what), square in zip(suspects, on_host, strict=True):
            if not math.isfinite(square):
                name = type(member.program.recipe.constraint).__name__
                raise RefusedError(
                    member.param,
                    f"its {what} NaN, infinity or values too large to square, which {name} would "
                    "spread over the tensor",
                )

    def run(self, values: Sequence[float]) -> None:
        if self.outside and values[self.lr]:
            for member in self.outside:
                member.enter()
            self.outside, self.entries = [], self._entries()
        start = 0
        for launch, count in self.launches:
            launch.run(self.grad_addresses[start : (start := start + count)], values)
        torch.autograd.graph.increment_version(self.fused)
        for member in self.plain:
            assert member.param.grad is not None
            plain.step(member.program, member.param, member.param.grad, member.state, values)

    def _entries(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self.states)))

    def _stays_plain(self, member: Member) -> bool:
        now = Member(self.recipe, member.param, member.state)
        return (
            now.program is member.program
            and now.weight.is_set_to(member.weight)
            and (
                self.recipe.backend != "auto" or member in self.overlapping or not can_address(now)
            )
        )


def _same(one: Sequence[object], other: Sequence[object]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _overlapping(members: list[Member]) -> set[Member]:
    """The members that share memory with another, and so cannot be stepped at the same time."""
    found, reach, furthest = set(), 0, None
    for member in sorted(members, key=lambda member: member.weight.data_ptr()):
        start = member.weight.data_ptr()
        if furthest and start < reach and member.weight.numel():
            found |= {member, furthest}
        if start + member.weight.nbytes > reach:
            reach, furthest = start + member.weight.nbytes, member
    return found


def _sum_of_squares(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    flat = storage.in_order(tensor := storage.real(tensor), storage.memory_order(tensor)).flatten()
    flat = flat if flat.itemsize > 2 else flat.float()
    return flat.dot(flat)
