"""One parameter's part in a step: the checks on it, and its entry into its set."""

import zlib
from typing import cast

import torch
from torch import Tensor

from wolfling.engine import storage
from wolfling.engine.formats import working_dtype
from wolfling.engine.program import Program, Source, trace
from wolfling.engine.recipe import Recipe
from wolfling.engine.update import update
from wolfling.sets import Box
from wolfling.sets.registry import to_text

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class RefusedError(Exception):
    """A parameter cannot be stepped. The optimizer, which knows its name, reports it."""

    def __init__(self, param: Tensor, reason: str) -> None:
        super().__init__(reason)
        self.param = param


class Member:
    """A parameter that has a gradient, with its state and its program. Making one checks them."""

    def __init__(self, recipe: Recipe, param: Tensor, state: storage.Stored) -> None:
        self.param, self.state = param, state
        self.weight = storage.real(param.detach())
        try:
            self._check(recipe)
            storage.check(state, param, recipe.slots)
            self.program = trace(update, recipe.for_tensor(self.weight), self.weight.dtype)
        except ValueError as error:
            raise RefusedError(param, str(error)) from None

    @property
    def grad(self) -> Tensor:
        return cast(Tensor, self.param.grad)

    def traced(self, source: Source) -> Program:
        return trace(source, self.program.recipe, self.program.dtype)

    def _check(self, recipe: Recipe) -> None:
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
        if any(
            size > 1 and not step for size, step in zip(param.shape, param.stride(), strict=True)
        ):
            raise ValueError("several of its entries share one place in memory")
        for tensor in (param, grad, *self.state.values()):
            if type(tensor) in (Tensor, torch.nn.Parameter) and _is_freed(tensor):
                raise ValueError("its memory, or that of its gradient or state, has been freed")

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
        # A box rounds its bounds to the weights' own dtype.
        x = (
            self.weight
            if isinstance(constraint, Box)
            else self.weight.to(working_dtype(self.weight.dtype))
        )
        inside, sizes = constraint.enter(x)
        storage.write({"weight": self.weight}, "weight", inside, small)
        for name in sizes.keys() & self.program.slots.keys():
            self.state[name].fill_(sizes[name])
        self.state["fitted_to"] = self._set_number()

    def _set_number(self) -> int:
        assert self.program.recipe.constraint
        return zlib.crc32(f"{to_text(self.program.recipe.constraint)} {self.weight.dtype}".encode())


def _is_freed(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.numel() or not torch._C._has_storage(tensor):
        return False
    spans = ((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + sum(spans) + 1) * tensor.itemsize
    return tensor.untyped_storage().nbytes() < needed
