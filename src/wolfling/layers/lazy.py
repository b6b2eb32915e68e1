"""The `weight` of a sparse layer, for model code that asks about it."""

from collections.abc import Callable, Sequence
from typing import Any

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
METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
}
"""The functions that read nothing of a tensor's entries."""


class LazyWeight(Tensor):
    """Has the shape and type of a dense weight, and builds the entries only for who reads them."""

    hollow: Tensor
    build: Callable[[], Tensor]

    @classmethod
    def of(cls, like: Tensor, shape: Sequence[int], build: Callable[[], Tensor]) -> "LazyWeight":
        hollow = like.new_zeros(()).expand(shape)
        weight = hollow.as_subclass(cls)
        weight.hollow, weight.build = hollow, build
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        edits = name in ("__set__", "__setitem__") or (name[-1:] == "_" and name[-2:] != "__")
        if edits and args and isinstance(args[0], cls):
            raise RuntimeError("Edit the original model's weight, then call to_sparse again.")

        def real(value: Any) -> Any:
            if not isinstance(value, cls):
                return value
            return value.hollow if func in METADATA else value.build()

        return func(*map_aggregate(args, real), **map_aggregate(kwargs or {}, real))
