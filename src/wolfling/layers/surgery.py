"""Replaces layers where they stand, and can take the changes back."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from wolfling.layers.attention import SplitAttention
from wolfling.layers.layers import SparseConv, SparseLayer, SparseLinear
from wolfling.layers.tiling import MAX_TAPS
from wolfling.layers.window import Window

_HUGGING_FACE_LINEAR = ("transformers.pytorch_utils", "Conv1D")
_FUSED_PATHS = {  # These paths read dense weights, and are taken only while an attribute is true.
    nn.TransformerEncoder: "use_nested_tensor",
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
}


def sparse_class(layer: nn.Module) -> type[SparseLinear | SparseConv] | None:
    """Return the class that can stand for a layer. A subclass may compute anything, so has none."""
    kind = type(layer)
    if "forward" in vars(layer):
        return None
    if kind is nn.Linear or (kind.__module__, kind.__name__) == _HUGGING_FACE_LINEAR:
        return SparseLinear
    if isinstance(layer, nn.Conv1d | nn.Conv2d) and kind in (nn.Conv1d, nn.Conv2d):
        return SparseConv if Window.of(layer).taps <= MAX_TAPS else None
    return None


def is_attention(layer: nn.Module) -> bool:
    return type(layer) is nn.MultiheadAttention and "forward" not in vars(layer)


def is_max_pool(layer: nn.Module) -> bool:
    return type(layer) is nn.MaxPool2d and not layer.return_indices and "forward" not in vars(layer)


def original_of(layer: nn.Module) -> nn.Module | None:
    """Return the layer that this one replaced, with its weights on the meta device."""
    return vars(layer).get("_original")


class Surgery:
    """Changes to a model. They can be undone until they are committed."""

    def __init__(self) -> None:
        self._swaps: list[Callable[[], None]] = []  # Each is its own inverse.
        self._removed: list[nn.Module] = []

    def replace(self, layer: nn.Module, new: nn.Module) -> None:
        """Turn the object `layer` into `new`, and `new` into what `layer` was.

        So every reference to the layer follows, from a plain list or a second name too. Its hooks
        stay with it, and so do plain attributes, such as `in_features`, that model code may read.
        """
        for name, value in vars(layer).items():
            if not name.startswith("_") and not hasattr(type(new), name) and not hasattr(new, name):
                setattr(new, name, value)
        if isinstance(new, SparseLayer | SplitAttention):
            vars(new)["_original"] = original_of(layer) or new
            self._removed.append(new)
        self._apply(partial(_exchange, layer, new))

    def assign(self, owner: Any, name: str, value: Any) -> None:
        def swap() -> None:
            nonlocal value
            previous = getattr(owner, name)
            setattr(owner, name, value)
            value = previous

        self._apply(swap)

    def leave_fused_paths(self, model: nn.Module) -> bool:
        """Make torch's transformers call their sparse layers. Return whether there were any."""
        before = len(self._swaps)
        for module in model.modules():
            for kind, switch in _FUSED_PATHS.items():
                if isinstance(module, kind) and any(map(original_of, module.modules())):
                    self.assign(module, switch, False)
        return len(self._swaps) > before

    def toggle(self) -> None:
        """Take all changes back, or make them again."""
        self._swaps.reverse()
        for swap in self._swaps:
            swap()

    def undo(self) -> None:
        self.toggle()
        self._swaps, self._removed = [], []

    def commit(self) -> int:
        """Free the weights of the layers that were replaced, and count them."""
        for layer in self._removed:
            layer.to_empty(device="meta")
        return len(self._removed)

    def _apply(self, swap: Callable[[], None]) -> None:
        swap()
        self._swaps.append(swap)


def _exchange(first: nn.Module, second: nn.Module) -> None:
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    for name in vars(nn.Module()):
        if "hook" in name:
            vars(first)[name], vars(second)[name] = vars(second)[name], vars(first)[name]
