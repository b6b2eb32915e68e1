"""Replace a layer where it stands, so that every reference to it follows."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

from torch import nn

_HOOKS = [name for name in vars(nn.Module()) if "hook" in name]

_FUSED_PATHS = {
    nn.TransformerEncoder: "use_nested_tensor",
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
}
"""torch's layers that read their children's weights directly while this attribute is true."""


def replace(layer: nn.Module, new: nn.Module) -> nn.Module:
    """Turn the object `layer` into `new`, and return an object that is what `layer` was.

    So a plain list or a second name that holds the layer gets the new one too. The layer keeps its
    hooks, and the plain attributes that model code may read, such as `in_features`.
    """
    for name, value in vars(layer).items():
        is_taken = hasattr(type(new), name) or hasattr(new, name)
        if not is_taken and not name.startswith("_"):
            setattr(new, name, value)
    new.train(layer.training)
    exchange(layer, new)
    return new


def exchange(first: nn.Module, second: nn.Module) -> None:
    """Give two objects each other's class and contents, but leave each its hooks."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    for name in _HOOKS:
        vars(first)[name], vars(second)[name] = vars(second)[name], vars(first)[name]


class Edits:
    """Changes to a model that can be taken back."""

    def __init__(self) -> None:
        self._undoings: list[Callable[[], None]] = []

    def replace(self, layer: nn.Module, new: nn.Module) -> nn.Module:
        """Do as the function `replace` does."""
        old = replace(layer, new)
        self._undoings.append(partial(exchange, layer, old))
        return old

    def assign(self, owner: Any, name: str, value: Any) -> None:
        self._undoings.append(partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def leave_fused_paths(self, model: nn.Module, replaced: Container[nn.Module]) -> bool:
        """Make torch's transformers call these layers. Return whether any did not already."""
        changed = False
        for parent in model.modules():
            for cls, switch in _FUSED_PATHS.items():
                is_fused = isinstance(parent, cls) and getattr(parent, switch)
                if is_fused and any(layer in replaced for layer in parent.modules()):
                    self.assign(parent, switch, False)
                    changed = True
        return changed

    def undo(self) -> None:
        while self._undoings:
            self._undoings.pop()()
