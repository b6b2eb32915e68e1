"""Put back what a model remembers of a run, such as a streaming layer's past."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_TORCHS_OWN = set(vars(nn.Module())) - {"_buffers"}
"""The attributes that hold a module's mode, parameters, children and hooks."""


@contextmanager
def keeping_state(model: nn.Module) -> Iterator[None]:
    """Restore every layer's attributes and buffers when the block ends, but not its parameters.

    That covers lists and dicts, to any depth, and the tensors in them. An object of another class
    is put back in its place, but not looked into.
    """
    with ExitStack() as restorers:
        seen: set[int] = set()
        for layer in model.modules():
            if isinstance(layer, torch.jit.ScriptModule):
                saved = dict(layer.named_buffers(recurse=False))
            else:
                saved = {k: v for k, v in vars(layer).items() if k not in _TORCHS_OWN}
                restorers.callback(_restore_attributes, vars(layer), saved)
            for value in saved.values():
                for restore in _restorers(value, seen):
                    restorers.callback(restore)
        yield


def _restorers(value: Any, seen: set[int]) -> Iterator[Callable[[], None]]:
    """Yield functions that undo any edit of a value in place."""
    if not isinstance(value, Tensor | dict | list | deque | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
            yield partial(_restore_tensor, value, value.detach().clone())
        return
    if type(value) in (dict, list, deque):
        yield partial(_refill, value, value.copy())  # type: ignore[union-attr]
    for part in value.values() if isinstance(value, dict) else value:
        yield from _restorers(part, seen)


def _restore_attributes(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys() - _TORCHS_OWN:
        del attributes[name]
    attributes.update(saved)


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape != saved.shape or tensor.dtype != saved.dtype or tensor.device != saved.device:
        tensor.data = saved
    elif not torch.equal(tensor, saved):
        tensor.data.copy_(saved)


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(saved)
    else:
        container.extend(saved)
