"""A step from start to finish. Each phase ends on every tensor before the next begins.

measure   each gradient's norm, where something depends on it
combine   those norms over groups and shards, and refuse the step if one is not finite
update    fit new tensors to their method, then apply each rule's move
select    one threshold for each sparsity budget
write     the sparse weights, and the averages that the update left out
"""

import math
from collections.abc import Callable, MutableMapping, Sequence
from functools import reduce
from itertools import compress
from operator import attrgetter, or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wolfling.engine import shards, stored
from wolfling.engine.bucket import Arguments, Mask
from wolfling.engine.budget import Budget
from wolfling.engine.entry import Entry, RefusedError, Tensors
from wolfling.engine.plan import Plan
from wolfling.methods import stages
from wolfling.rules.state import COUNTER

_MOVES = attrgetter("moves")


class _Roles(NamedTuple):
    """Which positions take part in what. They seldom change from one step to the next."""

    moves: Mask  # The rate is not 0.
    measured: Mask | None
    updated: Mask | None  # Here None means all that have a gradient, and elsewhere none.
    resting: Mask | None
    written: Mask
    only_averaged: Mask | None
    changed: list[Tensor]


class Stepper:
    """Takes the steps of some groups.

    Attributes:
        grad_norm: The norm that the last step clipped by, if it did.
    """

    def __init__(self) -> None:
        self.plan = Plan()
        self.grad_norm: float | None = None
        self._version = -1
        self._facts: tuple[Any, ...] = ()  # What `_roles` follows from.

    def step(self, state: MutableMapping[Tensor, Any], budgets: Sequence[Budget] = ()) -> None:
        """Step the plan's parameters, or raise an error with every weight as it was."""
        plan = self.plan
        tensors = plan.bind(state)
        if self._version != plan.version:
            self._survey()
        if self._is_on_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a step cannot be captured in a CUDA graph, as its counts and rates live on the "
                "CPU: call step() after each replay, or use torch.optim with capturable=True"
            )
        if self._is_simple and not plan.unfitted and all(map(_MOVES, plan.groups)):
            plan.run(stages.update, tensors)
            written = zip(tensors.params, tensors.grads, strict=True)
            torch.autograd.graph.increment_version([p for p, grad in written if grad is not None])
        else:
            self._step_in_phases(tensors, budgets)

    def _survey(self) -> None:
        """Work out, for each position, which phases it takes part in."""
        plan = self.plan

        def mask(holds: Callable[[Entry], bool]) -> Mask:
            marks = np.zeros(len(plan.params), np.bool_)
            for bucket in plan.buckets.values():  # Its entries have the same programs.
                marks[bucket.positions] = holds(bucket.entries[0])
            return marks

        has_budget = any(group.has_budget for group in plan.groups)
        clipped = mask(lambda entry: entry.step.spec.clips)
        self._averaged = averaged = mask(lambda entry: entry.step.spec.averages)
        self._measured = clipped | mask(lambda entry: has_budget or not entry.step.is_separable)
        self._clipped, self._facts = clipped.astype(np.float64) if clipped.any() else None, ()
        self._is_simple = not (has_budget or self._measured.any() or averaged.any())
        self._is_on_cuda = any(b.entries[0].param.is_cuda for b in plan.buckets.values())
        self._version = plan.version

    def _step_in_phases(self, tensors: Tensors, budgets: Sequence[Budget]) -> None:
        plan, members = self.plan, [budget.members(self.plan) for budget in budgets]
        has_grad = [grad is not None for grad in tensors.grads]
        facts = has_grad, list(map(_MOVES, plan.groups)), [one.tobytes() for one in members]
        if facts != self._facts:
            self._facts, self._roles = facts, self._assign_roles(facts[0], facts[1], members)
        roles = self._roles

        arguments = {} if roles.measured is None else self._measure(tensors, roles.measured)
        if plan.unfitted:
            self._fit([entry for p, entry in plan.unfitted.items() if roles.written[p]], tensors)
        plan.run(stages.update, tensors, roles.updated, arguments)
        if roles.resting is not None:
            plan.run(stages.advance_state, tensors, roles.resting, arguments)
        for budget, among in zip(budgets, members, strict=True):
            budget.enforce(plan, tensors, among, roles.moves)
        if roles.only_averaged is not None:
            plan.run(stages.advance_average, tensors, roles.only_averaged)
        torch.autograd.graph.increment_version(roles.changed)

    def _assign_roles(self, grads: list[bool], rates: list[bool], members: list[Mask]) -> _Roles:
        def unless_empty(mask: Mask) -> Mask | None:
            return mask if mask.any() else None

        has_grad, moves = (
            np.array(grads, np.bool_),
            np.array(rates, np.bool_).repeat(self.plan.sizes),
        )
        written, resting = reduce(or_, members, has_grad) & moves, unless_empty(has_grad & ~moves)
        return _Roles(
            moves=moves,
            measured=unless_empty(self._measured & has_grad),
            updated=None if resting is None else has_grad & moves,
            resting=resting,
            written=written,
            only_averaged=unless_empty(self._averaged & moves & ~written),
            changed=list(compress(self.plan.params, written | has_grad)),
        )

    def _measure(self, tensors: Tensors, measured: Mask) -> Arguments:
        plan = self.plan
        answers = plan.run(stages.measure_gradient, tensors, measured)
        squares = plan.add_over_shards(answers["squares"])
        if not math.isfinite(sum(squares.tolist())):
            position = int(np.isfinite(squares).argmin())
            settings = plan.entries[position].settings
            spreader = "max_grad_norm" if settings.spec.clips else settings.spec.method.name
            spreader = spreader or ("Sparsity" if settings.has_budget else "the step")
            raise RefusedError(
                tensors.params[position],
                "its gradient holds NaN, infinity or values too large to square, which "
                f"{spreader} would spread to other weights",
            )
        if self._clipped is None:
            return {}
        self.grad_norm = math.sqrt(squares @ self._clipped)
        return {"grad_norm": self.grad_norm}

    def _fit(self, entries: list[Entry], tensors: Tensors) -> None:
        if not entries:
            return
        for entry in entries:
            if not torch.stack(shards.gather(entry.whole).aminmax()).isfinite().all():
                raise RefusedError(entry.param, "its weights hold NaN or infinity")
        for entry in entries:
            step, state = entry.step, tensors.states[entry.position]
            before, local = shards.gather(entry.whole), entry.local_state(tensors)
            after, values = step.spec.method.fit(before, state)
            seed = float(state.get(COUNTER, 0))
            if after is not before:
                part = shards.part_of(after, entry.whole)
                stored.write(local, "weight", part, step.formats.get("weight"), seed)
            for name in values.keys() & step.slots.keys():
                local[name].fill_(values[name])  # Only 0 has the same bits in every format.
            for name in values.keys() & step.codes:
                stored.pair(state, name)
            state.update({name: values[name] for name in step.spec.method.marks})
            del self.plan.unfitted[entry.position]
        self.plan.rebind(entries, tensors)
