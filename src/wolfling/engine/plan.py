"""Decides how each tensor of a group is stepped, and notices when that no longer holds.

Making a plan checks everything and costs tens of microseconds a tensor. Keeping one costs a few
calls that each loop over all the tensors in C.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from wolfling.engine import plain, shards, storage
from wolfling.engine.cpu.addresses import Addresses
from wolfling.engine.cpu.kernel import compile_program
from wolfling.engine.cpu.launch import Launch
from wolfling.engine.gpu import launch as gpu
from wolfling.engine.member import Member, RefusedError
from wolfling.engine.program import Source
from wolfling.engine.recipe import Recipe
from wolfling.engine.update import rest, screen, update

_LAUNCHERS: dict[str, list[type[Launch]]] = {
    "auto": [Launch],
    "triton": [gpu.Launch, Launch],
    "torch": [],
}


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
        values: list[float],
    ) -> None:
        self.recipe, self.params, self.states = recipe, params, states
        members = [Member(recipe, *pair) for pair in zip(params, states, strict=True)]
        options = recipe.options(values)
        for member in members:
            member.conform(options)
        self.outside = [member for member in members if member.is_outside]
        self.lr = recipe.variables.index("lr")

        fusable = {member: launcher for member in members if (launcher := _launcher(member))}
        self.overlapping = _overlapping(fusable)
        self.plain = [m for m in members if m not in fusable or m in self.overlapping]
        lots = defaultdict(list)
        for member, launcher in fusable.items():
            if member not in self.overlapping:
                lots[launcher, member.program, member.weight.device].append(member)
        self.fused = [_Fused(launcher, lot) for (launcher, *_), lot in lots.items()]
        self.backends = {lot.launcher.name for lot in self.fused} | {"torch" for _ in self.plain}
        self.entries = self._entries()

    def holds(self, recipe: Recipe, params: list[Tensor], states: list[storage.Stored]) -> bool:
        """Tell whether this plan fits the next step, and if so take up its gradients."""
        return (
            recipe is self.recipe
            and _same(params, self.params)
            and _same(states, self.states)
            and _same(self._entries(), self.entries)
            and all(map(_Fused.holds, self.fused))
            and all(map(self._stays_plain, self.plain))
        )

    def check(self, values: list[float]) -> None:
        """Refuse numbers that a set would spread over a whole tensor, before anything changes."""
        if self.recipe.constraint is None:
            return
        for member in self.outside if values[self.lr] else ():
            if not shards.gather(member.whole).isfinite().all():
                raise RefusedError(member.param, "its weights hold NaN or infinity")
        for lot in self.fused:
            if not lot.members[0].program.separable:
                _require_finite(lot.members, lot.run(screen, values).answers())
        if coupled := [member for member in self.plain if not member.program.separable]:
            squares = [plain.run(member.traced(screen), member, values) for member in coupled]
            _require_finite(coupled, torch.stack([s.to(squares[0]) for s in squares]).tolist())

    def run(self, values: list[float]) -> None:
        source = update if values[self.lr] else rest
        if self.outside and source is update:
            for member in self.outside:
                member.enter()
            self.outside, self.entries = [], self._entries()
        for lot in self.fused:
            lot.run(source, values)
        for member in self.plain:
            plain.run(member.traced(source), member, values)
        torch.autograd.graph.increment_version(self.params)

    def _entries(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self.states)))

    def _stays_plain(self, member: Member) -> bool:
        now = Member(self.recipe, member.param, member.state)
        return (
            now.program is member.program
            and now.weight.is_set_to(member.weight)
            and (member in self.overlapping or not _launcher(now))
        )


class _Fused:
    """Tensors that share a kernel, and the proof that the addresses it holds are still theirs."""

    def __init__(self, launcher: type[Launch], members: list[Member]) -> None:
        self.launcher = launcher
        self.members, self.params = members, [member.param for member in members]
        state = [member.state[name] for member in members for name in members[0].program.places]
        self.fixed = self.params + state
        self.is_sharded = any(member.is_sharded for member in members)
        params, grads, fixed = self.tensors()
        self.addresses = Addresses(fixed, grads)
        # While its old memory is held, state that is given new memory must change its address.
        self.memory = [tensor.untyped_storage() for tensor in fixed[len(params) :]]
        # What torch.compile checks its inputs with: type, dtype, device, sizes and strides.
        guards: Any = TensorGuards
        self.guards = guards(*params, *grads, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self.launches: dict[Source, Launch] = {update: launcher(members[0].program, members)}
        compile_program(members[0].traced(rest))  # Now, so that no schedule stalls on reaching 0.

    def tensors(self) -> Sequence[list[Any]]:
        """This process's part of the weights, the gradients, and the weights with the state."""
        tensors = self.params, [param.grad for param in self.params], self.fixed
        return [list(map(shards.local, some)) for some in tensors] if self.is_sharded else tensors

    def holds(self) -> bool:
        params, grads, fixed = self.tensors()
        return (
            self.guards.check(*params, *grads)
            and (not self.is_sharded or all(shards.placed_alike(p, p.grad) for p in self.params))
            and self.addresses.follow(fixed, grads)
        )

    def run(self, source: Source, values: list[float]) -> Launch:
        if source not in self.launches:
            self.launches[source] = self.launcher(self.members[0].traced(source), self.members)
        self.launches[source].run(self.addresses.moving, values)
        return self.launches[source]


def _launcher(member: Member) -> type[Launch] | None:
    launchers = _LAUNCHERS[member.program.recipe.backend]
    return next((launcher for launcher in launchers if launcher.takes(member)), None)


def _same(one: Sequence[object], other: Sequence[object]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _require_finite(members: list[Member], squares: list[float]) -> None:
    for member, square in zip(members, squares, strict=True):
        if not math.isfinite(square):
            raise RefusedError(
                member.param,
                "its gradient holds NaN, infinity or values too large to square, which "
                f"{type(member.program.recipe.constraint).__name__} would spread over the tensor",
            )


def _overlapping(members: Iterable[Member]) -> set[Member]:
    """The members that share memory with another, and so cannot be stepped at the same time."""
    found, reach, furthest = set(), 0, None
    for member in sorted(members, key=lambda member: member.weight.data_ptr()):
        start = member.weight.data_ptr()
        if furthest and start < reach and member.weight.numel():
            found |= {member, furthest}
        if start + member.weight.nbytes > reach:
            reach, furthest = start + member.weight.nbytes, member
    return found
