"""The `weight` of a sparse or factorized layer, for model code that asks about it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

_PROPERTIES = (
    "dtype",
    "device",
    "shape",
    "ndim",
    "layout",
    "requires_grad",
    "is_cuda",
    "is_nested",
)
_METHODS = ("size", "dim", "numel", "is_floating_point", "element_size", "__len__")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
}
"""The functions that read nothing of a tensor's entries."""


class HasLazyWeight:
    """Marks a layer that holds its weight in another form, and so is best called."""


class LazyWeight(Tensor):
    """Has the shape and type of a dense weight, and builds the entries only for who reads them.

    An edit would be lost, so it is refused, through views and `.data` too.
    """

    hollow: Tensor
    build: Callable[[], Tensor]

    @classmethod
    def of(cls, like: Tensor, shape: Sequence[int], build: Callable[[], Tensor]) -> Tensor:
        if torch.compiler.is_compiling():
            return build()
        hollow = like.new_zeros(()).expand(shape).requires_grad_(like.requires_grad)
        weight = hollow.detach().as_subclass(cls)
        weight.hollow, weight.build = hollow, build
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(_edited(func, args, kwargs), cls):
            raise RuntimeError(
                "This weight is computed from its layer's parameters, so it cannot be edited. In a "
                "sparse layer, edit `values` or call wf.to_dense first. In a factorized one, edit "
                "its two thin layers."
            )
        built: list[Tensor] = []

        def real(value: Any) -> Any:
            if not isinstance(value, cls):
                return value
            if func in _METADATA:
                return value.hollow
            built.append(value.build())
            return built[-1]

        def protected(result: Any) -> Any:
            if isinstance(result, np.ndarray):
                result.flags.writeable = False
            elif isinstance(result, Tensor) and any(_overlap(result, one) for one in built):
                return cls.of(result, result.shape, lambda: result)
            return result

        result = func(*map_aggregate(args, real), **map_aggregate(kwargs, real))
        return tuple(map(protected, result)) if type(result) is tuple else protected(result)


def _edited(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the argument that a function writes to, if any."""
    name = getattr(func, "__name__", "")
    is_in_place = name in ("__set__", "__setitem__") or (name[-1:] == "_" and name[-2:] != "__")
    if is_in_place or kwargs.get("inplace"):
        return [*args, *kwargs.values()][0]
    return kwargs.get("out")


def _overlap(first: Tensor, second: Tensor) -> bool:
    try:
        return first.untyped_storage() is second.untyped_storage()
    except NotImplementedError:  # Some layouts, and the tensors of torch.func, have no storage.
        return False
