"""Lets old pickles find the classes and functions that have moved since they were written.

A pickle names each by its module. Modules that are gone are made up here when they are imported.
"""

import importlib
import importlib.abc
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "coupling": {
        "ChannelGroup": "model.channels.ChannelGroup",
        "Channels": "model.channels.Channels",
        "Span": "model.channels.Span",
        "Whole": "model.channels.Whole",
    },
    "inference": {},
    "inference.attention": {"SplitAttention": "layers.old_copies.PickledAttention"},
    "inference.layers": {
        "ChannelsLastMaxPool": "layers.convolution.ChannelsLastMaxPool",
        "FoldedNorm": "layers.old_copies.FoldedNorm",
        "SparseConv": "layers.old_copies.PickledLayer",
        "SparseLinear": "layers.old_copies.PickledLayer",
    },
    "inference.loading": {"match_layers": "layers.loading.match_layers"},
    "inference.window": {"Window": "kernels.sparse.window.Window"},
    "optim.sparsity": {"Sparsity": "sparsity.config.Sparsity"},
}
"""For each old module of the package, where its names are now."""


def install() -> None:
    """Answer for the old names, in modules that are gone and in those that are imported by now."""
    sys.meta_path.append(_GoneModules())
    for name in MOVED:
        if module := sys.modules.get(f"wolfling.{name}"):
            _forward(module)


class _GoneModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It is asked last, so only about modules that have no file."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        is_gone = package == "wolfling" and rest in MOVED
        return ModuleSpec(name, self, is_package=True) if is_gone else None

    def exec_module(self, module: ModuleType) -> None:
        _forward(module)


def _forward(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_find, module.__name__.removeprefix("wolfling."))


def _find(old_module: str, name: str) -> Any:
    if name not in MOVED[old_module]:
        raise AttributeError(f"module 'wolfling.{old_module}' has no attribute {name!r}")
    module, _, new_name = MOVED[old_module][name].rpartition(".")
    return getattr(importlib.import_module(f"wolfling.{module}"), new_name)
