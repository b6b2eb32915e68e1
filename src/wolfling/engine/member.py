"""One parameter's part in a step: the checks on it, its state, and its entry into its set."""

import zlib
from typing import cast

import torch
from torch import Tensor

from wolfling.engine import shards, storage
from wolfling.engine.formats import working_dtype
from wolfling.engine.program import Program, Source, trace
from wolfling.engine.recipe import Recipe
from wolfling.engine.update import update
from wolfling.rules.base import Options
from wolfling.sets import Box
from wolfling.sets.registry import to_text

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class RefusedError(Exception):
    """A parameter cannot be stepped. The optimizer, which knows its name, reports it."""

    def __init__(self, param: Tensor, reason: str) -> None:
        super().__init__(reason)
        self.param = param


class Member:
    """A parameter that has a gradient, with its state and its program. Making one checks them.

    Attributes:
        whole: The parameter's values, as reals.
        weight: The part of them that this process holds: all, unless they are sharded.
    """

    def __init__(self, recipe: Recipe, param: Tensor, state: storage.Stored) -> None:
        self.param, self.state = param, state
        self.is_sharded = shards.is_sharded(param)
        try:
            self._check_placement(recipe)
            self.whole = storage.real(param.detach())
            self.weight: Tensor = shards.local(self.whole)
            self._check_tensors(recipe)
            storage.check(state, param, recipe.slots)
            self.program = trace(update, recipe.for_tensor(self.whole), self.weight.dtype)
        except ValueError as error:
            raise RefusedError(param, str(error)) from None

    @property
    def grad(self) -> Tensor:
        return cast(Tensor, self.param.grad)

    @property
    def stored(self) -> storage.Stored:
        """This process's part of the state."""
        return {name: shards.local(value) for name, value in self.state.items()}

    def traced(self, source: Source) -> Program:
        return trace(source, self.program.recipe, self.program.dtype)

    def conform(self, options: Options) -> None:
        """Give the state all that the program needs, in its format and beside the weights."""
        fields = [name for name, slot in self.program.slots.items() if slot.kind != "scalar"]
        stored = self.state | {
            name: shards.part_of(self.state[name], self.param)
            for name in fields
            if self.state.get(name) is not None
        }
        storage.conform(stored, shards.local(self.param), self.program, options)
        for name in fields:
            kept = stored[name] is shards.local(self.state.get(name))
            stored[name] = self.state[name] if kept else shards.spread(stored[name], self.param)
        if constraint := self.program.recipe.constraint:
            stored.setdefault("fitted_to", 0)
            if (shape := constraint.warm_start_shape(self.whole.shape)) is not None:
                fresh = self.weight.new_zeros(shape, dtype=working_dtype(self.weight.dtype))
                warm = stored.get("warm_start", fresh)
                stored["warm_start"] = warm.to(fresh) if warm.shape == shape else fresh
        self.state.clear()
        self.state.update(stored)

    @property
    def is_outside(self) -> bool:
        """Whether its set has yet to be fitted to it, be it the first or a replacement."""
        return self.program.recipe.constraint is not None and (
            self.state["fitted_to"] != self._set_number()
        )

    def enter(self) -> None:
        """Fit the set and bring the weights inside it. What that removes is dropped."""
        constraint, small = self.program.recipe.constraint, self.program.formats.get("weight")
        assert constraint
        x = shards.gather(self.whole)
        if not isinstance(constraint, Box):  # A box rounds its bounds to the weights' own dtype.
            x = x.to(working_dtype(x.dtype))
        inside, sizes = constraint.enter(x)
        storage.write({"weight": self.weight}, "weight", shards.part_of(inside, self.whole), small)
        for name in sizes.keys() & self.program.slots.keys():
            self.state[name].fill_(sizes[name])
        if "owed" in self.state:
            self.stored["owed"].zero_()
        self.state["fitted_to"] = self._set_number()

    def _set_number(self) -> int:
        assert self.program.recipe.constraint
        return zlib.crc32(f"{to_text(self.program.recipe.constraint)} {self.weight.dtype}".encode())

    def _check_placement(self, recipe: Recipe) -> None:
        if self.is_sharded and recipe.state_dtype == torch.int8:
            raise ValueError("it is sharded, and int8 blocks do not reshard: use bfloat16 state")
        if self.is_sharded and self.param.is_complex():
            raise ValueError("it is both sharded and complex")
        if recipe.constraint and getattr(self.param, "_fsdp_flattened", False):
            raise ValueError(
                "FullyShardedDataParallel has flattened it, so its set cannot see the whole "
                "tensor: use fully_shard"
            )

    def _check_tensors(self, recipe: Recipe) -> None:
        param, grad = self.param, self.grad
        if self.weight.dtype not in _DTYPES or param.layout != torch.strided:
            raise ValueError(f"it is {param.dtype} in {param.layout}, not dense floating point")
        if grad.layout != torch.strided and not recipe.rule.takes_sparse:
            raise ValueError("its gradient is sparse, which only SGD and Adagrad take")
        if (grad.shape, grad.device) != (param.shape, param.device):
            raise ValueError(
                f"its shape is {tuple(param.shape)} on {param.device}, but its gradient has "
                f"{tuple(grad.shape)} on {grad.device}"
            )
        steps = zip(param.shape, param.stride(), strict=True)
        if param.numel() and any(size > 1 and not step for size, step in steps):
            raise ValueError("several of its entries share one place in memory")
        for tensor in map(shards.local, (param, grad, *self.state.values())):
            if type(tensor) in (Tensor, torch.nn.Parameter) and _is_freed(tensor):
                raise ValueError("its memory, or that of its gradient or state, has been freed")


def _is_freed(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.numel() or not torch._C._has_storage(tensor):
        return False
    spans = ((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + sum(spans) + 1) * tensor.itemsize
    return tensor.untyped_storage().nbytes() < needed
