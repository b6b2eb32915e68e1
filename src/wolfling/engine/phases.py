"""A step from start to finish. Each phase ends on every tensor before the next begins.

    measure   each gradient's norm, where something depends on it
    combine   those norms over groups and shards, and refuse the step if one is not finite
    start     the tensors that are new to their method, or whose weights were reloaded
    update    apply each rule's move
    finish    whatever each coordinator does after that, and the averages that are left

Most steps are the update alone.
"""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wolfling.engine import shards, stored
from wolfling.engine.bucket import Arguments, Mask
from wolfling.engine.coordinator import Coordinator
from wolfling.engine.entry import Entry, RefusedError, States, StepTensors
from wolfling.engine.plan import Plan
from wolfling.engine.reloads import ReloadWatch
from wolfling.methods import average, phases
from wolfling.rules.state import COUNTER

_MOVES = attrgetter("moves")

# How much a tensor must change between two steps, as a share of its norm, to count as reloaded.
_RESTARTS_METHODS = 0.02
_RESTARTS_AVERAGES = 0.25  # An average soon forgets a small detour, and a restart has a price.


class _Roles(NamedTuple):
    """Which positions take part in what. They seldom change from one step to the next.

    A mask that would be empty is None.
    """

    moves: Mask  # The rate is not 0.
    measured: Mask | None
    updated: Mask | None  # Here None means all that have a gradient.
    only_advanced: Mask | None  # They have a gradient, and a rate of 0.
    written: Mask
    only_averaged: Mask | None
    changed: list[Tensor]


class Stepper:
    """Takes the steps of some groups.

    Attributes:
        grad_norm: The norm that the last step clipped by, if any group clips.
    """

    def __init__(self) -> None:
        self.plan = Plan()
        self.watch = ReloadWatch()
        self.grad_norm: float | None = None
        self._remembered: dict[Tensor, list[str]] = {}
        self._surveyed: tuple[int, bool] | None = None
        self._facts: tuple[Any, ...] = ()  # What `_roles` follows from.

    def step(self, states: States, coordinators: Sequence[Coordinator] = ()) -> None:
        """Step the plan's parameters, or raise an error with every weight as it was."""
        plan, watch = self.plan, self.watch
        tensors = plan.bind(states)
        if self._surveyed != (plan.version, bool(coordinators)):
            self._drop_lapsed_state(tensors)
            self._survey(bool(coordinators))
        if self._is_on_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a step cannot be captured in a CUDA graph, as its counts and rates live on the "
                "CPU: call step() after each replay, or use torch.optim with capturable=True"
            )
        change = 0.0
        if watch.has_samples:
            change = watch.change(plan, tensors)
        elif coordinators and any(one.finds_other_weights(plan, tensors) for one in coordinators):
            change = 1.0
        if self._is_simple and not (plan.unfitted or change) and all(map(_MOVES, plan.groups)):
            plan.run(phases.update, tensors)
            written = zip(tensors.params, tensors.grads, strict=True)
            torch.autograd.graph.increment_version([p for p, grad in written if grad is not None])
        else:
            self._step_in_phases(tensors, coordinators, change)
        if watch.samples:
            watch.take_samples(tensors)

    def _drop_lapsed_state(self, tensors: StepTensors) -> None:
        """A tensor that leaves its method moves on, so what that remembered will not hold again."""
        for position, entry in self.plan.entries.items():
            method, used = entry.step.spec.method, entry.step.slots
            for name in self._remembered.pop(entry.param, ()):
                if name not in used and tensors.states[position]:
                    tensors.states[position].pop(name, None)
            if method.remembers_weights:
                fields = (name for name, slot in used.items() if slot.shape == "weights")
                self._remembered[entry.param] = list(method.slots.keys() & fields)

    def _survey(self, has_coordinators: bool) -> None:
        """Work out, for each position, which phases it takes part in."""
        plan = self.plan

        def mask(holds: Callable[[Entry], bool]) -> Mask:
            marked = np.zeros(len(plan.params), np.bool_)
            for bucket in plan.buckets.values():  # Its entries have the same programs.
                marked[bucket.positions] = holds(bucket.entries[0])
            return marked

        clips = any(group.spec.clips for group in plan.groups)
        clipped = mask(lambda entry: entry.step.spec.clips)
        self._clipped = clipped.astype(np.float64) if clips else None
        self._averaged = mask(lambda entry: entry.step.spec.averages)
        self._measured = clipped | mask(lambda e: has_coordinators or not e.step.is_separable)
        self._is_simple = not (clips or has_coordinators or (self._measured | self._averaged).any())
        self._is_on_cuda = any(b.entries[0].param.is_cuda for b in plan.buckets.values())
        self.watch.choose(plan, has_coordinators)
        self.grad_norm, self._facts, self._surveyed = None, (), (plan.version, has_coordinators)

    def _step_in_phases(
        self, tensors: StepTensors, coordinators: Sequence[Coordinator], change: float
    ) -> None:
        plan = self.plan
        members = [coordinator.members(plan) for coordinator in coordinators]
        roles = self._roles_for(tensors, members)

        arguments = self._measure(tensors, roles.measured, coordinators)
        if plan.unfitted or change:
            self._start(tensors, roles.written, change)
        for coordinator in coordinators:
            coordinator.before_update(plan, tensors, is_reloaded=change > _RESTARTS_METHODS)

        plan.run(phases.update, tensors, roles.updated, arguments)
        if roles.only_advanced is not None:
            plan.run(phases.advance_state, tensors, roles.only_advanced, arguments)

        for coordinator, own in zip(coordinators, members, strict=True):
            coordinator.after_update(plan, tensors, own, roles.moves)
        if roles.only_averaged is not None:
            plan.run(phases.advance_average, tensors, roles.only_averaged)
        torch.autograd.graph.increment_version(roles.changed)

    def _roles_for(self, tensors: StepTensors, members: list[Mask]) -> _Roles:
        grads = [grad is not None for grad in tensors.grads]
        rates = list(map(_MOVES, self.plan.groups))
        if (facts := (grads, rates, [own.tobytes() for own in members])) == self._facts:
            return self._roles

        has_grad = np.array(grads, np.bool_)
        moves = np.array(rates, np.bool_).repeat(self.plan.sizes)
        written = np.logical_or.reduce([has_grad, *members]) & moves
        only_advanced = _unless_empty(has_grad & ~moves)
        self._roles: _Roles = _Roles(
            moves=moves,
            measured=_unless_empty(self._measured & has_grad),
            updated=None if only_advanced is None else has_grad & moves,
            only_advanced=only_advanced,
            written=written,
            only_averaged=_unless_empty(self._averaged & moves & ~written),
            changed=list(compress(self.plan.params, written | has_grad)),
        )
        self._facts = facts
        return self._roles

    def _measure(
        self, tensors: StepTensors, measured: Mask | None, coordinators: Sequence[Coordinator]
    ) -> Arguments:
        """Refuse a gradient that would spoil other weights, and return what the update needs."""
        if measured is None:
            self.grad_norm = None if self._clipped is None else 0.0
            return {"grad_norm": 0.0}
        plan = self.plan
        outputs = plan.run(phases.measure_gradient, tensors, measured)
        squares = plan.add_over_shards(outputs["squares"])
        if not math.isfinite(sum(squares.tolist())):
            entry = plan.entries[int(np.isfinite(squares).argmin())]
            feature = coordinators[0].name if coordinators else entry.step.spec.method.name
            feature = "max_grad_norm" if entry.step.spec.clips else feature or "the step"
            raise RefusedError(
                entry.param,
                "its gradient holds NaN, infinity or values too large to square, which "
                f"{feature} would spread to other weights",
            )
        if self._clipped is None:
            return {}
        self.grad_norm = math.sqrt(squares @ self._clipped)
        return {"grad_norm": self.grad_norm}

    def _start(self, tensors: StepTensors, written: Mask, change: float) -> None:
        """Fit the tensors that are new to their method, and restart those that were reloaded."""
        plan = self.plan
        with_state = [entry for p, entry in plan.entries.items() if tensors.states[p]]
        starting = [entry for position, entry in plan.unfitted.items() if written[position]]
        if change > _RESTARTS_METHODS:
            fitted = (entry for entry in with_state if entry.position not in plan.unfitted)
            starting += [entry for entry in fitted if entry.step.spec.method.remembers_weights]
        for entry in starting:
            if not torch.stack(shards.gather(entry.unsharded).aminmax()).isfinite().all():
                raise RefusedError(entry.param, "its weights hold NaN or infinity")

        for entry in starting:
            _start_method(entry, tensors, is_new=entry.position in plan.unfitted)
            plan.unfitted.pop(entry.position, None)
        if starting:
            plan.rebind(starting, tensors)
        if change > _RESTARTS_AVERAGES:
            for entry in with_state:
                if entry.step.spec.averages:
                    average.restart(entry.local_state(tensors), shards.local(entry.param))


def _start_method(entry: Entry, tensors: StepTensors, is_new: bool) -> None:
    """Store the weights and state that a tensor's method starts from."""
    step, method = entry.step, entry.step.spec.method
    state, local = tensors.states[entry.position], entry.local_state(tensors)
    before = shards.gather(entry.unsharded)
    after, values = (method.fit if is_new else method.restart)(before, state)
    if after is not before:
        part, seed = shards.part_of(after, entry.unsharded), float(state.get(COUNTER, 0))
        stored.write(local, "weight", part, step.formats.get("weight"), seed)
    for name in values.keys() & step.slots.keys():
        local[name].fill_(values[name])  # Only 0 has the same bits in every format.
    for name in values.keys() & step.codes:
        stored.pair(state, name)
    state.update({name: values[name] for name in method.metadata if name in values})


def _unless_empty(mask: Mask) -> Mask | None:
    return mask if mask.any() else None
