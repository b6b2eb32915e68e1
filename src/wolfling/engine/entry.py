"""One parameter's part in a plan, and the checks on it."""

from array import array
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from wolfling._compat import tensors as private
from wolfling.engine import shards, state, stored, strides
from wolfling.engine.stored import Stored
from wolfling.engine.traced_step import trace_step
from wolfling.methods.base import Method
from wolfling.methods.spec import StepSpec

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

States: TypeAlias = MutableMapping[Tensor, Stored]
"""An optimizer's `state`, which makes a parameter's dictionary when that is first indexed."""


class RefusedError(Exception):
    """A parameter cannot be stepped. The optimizer, which knows its name, reports it."""

    def __init__(self, param: Tensor, reason: str) -> None:
        super().__init__(reason)
        self.param = param


@dataclass(eq=False, slots=True)
class Settings:
    """A group as the engine sees it. A new spec makes new settings, but new values do not.

    Attributes:
        values: Those of the spec's variables, the first of which is `lr`. Kernels read them.
        methods: By index in the group, the tensors that take another method than the spec's.
        tensor_constants: By parameter, options that are compiled in beside the spec's.
    """

    spec: StepSpec
    values: "array[float]"
    backend: str = "auto"
    methods: Mapping[int, Method] = field(default_factory=dict)
    tensor_constants: Mapping[Tensor, tuple[tuple[str, Hashable], ...]] = field(
        default_factory=dict
    )

    @property
    def moves(self) -> bool:
        return self.values[0] != 0

    def options(self) -> dict[str, Any]:
        return dict(self.spec.constants) | dict(zip(self.spec.variables, self.values, strict=True))

    def spec_for(self, param: Tensor, index: int | None = None) -> StepSpec:
        """Return the spec of one of its tensors, which has some index in the group."""
        spec = self.spec
        if index is not None and index in self.methods:
            spec = replace(spec, method=self.methods[index])
        if extra := self.tensor_constants.get(param):
            spec = replace(spec, constants=spec.constants + extra)
        return spec.for_tensor(strides.real(param))


@dataclass(slots=True)
class StepTensors:
    """All that one step reads, by position in the plan. Only while it runs is any of it held.

    Attributes:
        held: The state's tensors whose addresses are in use, so that no other thread frees them.
    """

    params: list[Tensor]
    grads: list[Any]
    states: list[Any]
    held: list[Any] = field(default_factory=list)


class Entry:
    """A parameter that has passed its checks. It holds none of the memory that is stepped.

    Attributes:
        count: The real numbers in this process's part of it.
        bucket_key: Its back end, and what that one's `key` gives for it.
        copies_gradient: Whether each step must first `align_gradient`.
        fingerprint: What its bucket has recorded of the form that was checked, or None.
        metadata: The state's plain numbers. The guard knows them by identity, so they are held.
    """

    def __init__(
        self, position: int, tensors: StepTensors, settings: Settings, spec: StepSpec
    ) -> None:
        self.position, self.settings = position, settings
        self.param = param = tensors.params[position]
        self.is_sharded = shards.is_sharded(param)
        self.count = shards.local(param).numel() * (1 + param.is_complex())
        self.bucket_key: Any = None
        self.copies_gradient = False
        self.fingerprint: Any = None
        self.metadata: list[int] = []
        held = tensors.states[position] or {}
        try:
            _check_parameter(param, spec, self.is_sharded)
            _check_gradient(param, tensors.grads[position], spec)
            if held:
                stored.unguard(held, param)
                state.check(held, param, spec.slots)
                _check_memory(*held.values())
            self.step = trace_step(spec, param.dtype.to_real())
        except ValueError as error:
            raise RefusedError(param, str(error)) from None

    @property
    def unsharded(self) -> Tensor:
        """The parameter's values, as reals."""
        return strides.real(self.param.detach())

    @property
    def weight(self) -> Tensor:
        """The part of them that this process holds: all, unless they are sharded."""
        return shards.local(self.unsharded)

    @property
    def steps_idle(self) -> bool:
        """Whether the step has work for it even when it has no gradient."""
        return self.step.spec.averages or bool(self.step.spec.method.later_phases)

    def conform(self, held: Stored) -> None:
        """Give the state all that the step needs."""
        try:
            state.conform(held, self.param, self.step, self.settings.options())
        except ValueError as error:
            raise RefusedError(self.param, str(error)) from None
        self.forget_fingerprint(held)

    def forget_fingerprint(self, held: Stored) -> None:
        """Have its next bucket record afresh what form the tensors are in."""
        self.fingerprint, self.metadata = None, [held[name] for name in self.step.metadata]

    def align_gradient(self, tensors: StepTensors) -> bool:
        """Copy the gradient unless it is plain memory in the weights' layout, and tell which."""
        param, grad = self.param, tensors.grads[self.position]
        if grad is None or grad.dtype != param.dtype:
            return False
        part = shards.local(grad)
        if private.is_plain_memory(part) and strides.same_layout(shards.local(param), part):
            return False
        try:
            _check_gradient(param, grad, self.step.spec)
        except ValueError as error:
            raise RefusedError(param, str(error)) from None
        tensors.grads[self.position] = torch.empty_like(param).copy_(grad.to_dense())
        return True

    @property
    def can_be_cloned(self) -> bool:
        """Whether its first state follows from its form alone."""
        starts = (slot.start for slot in self.step.slots.values())
        return not (self.is_sharded or self.copies_gradient or "weight" in starts)

    def clones(
        self, positions: list[int], tensors: StepTensors, states: States
    ) -> Iterator["Entry"]:
        """Yield the entries of new tensors of this one's form, with copies of its fresh state.

        That takes a sixth of the time of checking each and making its state.
        """
        own, count = tensors.states[self.position], len(positions)
        columns = (
            private.copies(x, count) if isinstance(x, Tensor) else [x] * count for x in own.values()
        )
        for position, *values in zip(positions, *columns, strict=True):
            clone, param = object.__new__(Entry), tensors.params[position]
            clone.__dict__ = vars(self) | {"position": position, "param": param}
            held = tensors.states[position] = states[param]
            held.update(zip(own, values, strict=True))
            for name in self.step.codes:
                stored.pair(held, name)
            yield clone

    def local_state(self, tensors: StepTensors) -> Stored:
        """This process's part of the state, with the weights and gradient under their names."""
        own = {"weight": self.param, "grad": tensors.grads[self.position]}
        held = tensors.states[self.position] | own
        if not self.is_sharded:
            return held
        return {name: shards.local(value) for name, value in held.items()}


def create_state(param: Tensor, held: Stored, settings: Settings) -> None:
    """Give a parameter the state that its first step would."""
    Entry(0, StepTensors([param], [None], [held]), settings, settings.spec_for(param)).conform(held)


def _check_gradient(param: Tensor, grad: Tensor | None, spec: StepSpec) -> None:
    """Raise `ValueError` unless the rule can step `param` with `grad`."""
    if grad is None:
        return
    if grad.layout != torch.strided and not spec.rule.takes_sparse:
        raise ValueError("its gradient is sparse, which only SGD and Adagrad take")
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"its shape is {tuple(param.shape)} on {param.device}, but its gradient has "
            f"{tuple(grad.shape)} on {grad.device}"
        )
    _check_memory(grad)


def _check_parameter(param: Tensor, spec: StepSpec, is_sharded: bool) -> None:
    if is_sharded and spec.state_dtype == torch.int8:
        raise ValueError("it is sharded, and int8 blocks do not reshard: use bfloat16 state")
    if is_sharded and param.is_complex():
        raise ValueError("it is both sharded and complex")
    if param.dtype.to_real() not in _DTYPES or param.layout != torch.strided:
        raise ValueError(f"it is {param.dtype} in {param.layout}, not dense floating point")
    if not param.is_contiguous():
        steps = zip(param.shape, param.stride(), strict=True)
        if any(size > 1 and not step for size, step in steps):
            raise ValueError("several of its entries share one place in memory")
    if spec.method.later_phases and param.numel() >= 2**31:
        raise ValueError(f"{spec.method.name} takes tensors of under 2^31 entries")
    _check_memory(param)


def _check_memory(*values: object) -> None:
    if has_freed_memory(*values):
        raise ValueError("its memory, or that of its gradient or state, has been freed")


def has_freed_memory(*values: object) -> bool:
    """Tell whether any tensor's storage has been resized to less than it needs."""
    return any(map(_is_freed, map(shards.local, values)))


def _is_freed(value: Any) -> bool:
    if not (isinstance(value, Tensor) and private.has_own_memory(value) and value.numel()):
        return False
    needed = int(value.storage_offset()) + strides.extent(value.shape, value.stride())
    return value.untyped_storage().nbytes() < needed * value.itemsize
