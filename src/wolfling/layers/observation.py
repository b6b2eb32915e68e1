"""Watches a model run on an example, to learn how it uses its layers."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from wolfling.layers.lazy import METADATA
from wolfling.layers.surgery import is_attention, is_max_pool, sparse_class

_KEPT_CALLS = 4


@dataclass
class Output:
    """One result of a layer.

    Attributes:
        readers: For each operation that read it, the innermost module that was running.
    """

    dims: int
    tensor: weakref.ref[Tensor]
    readers: list[nn.Module | None] = field(default_factory=list)
    escaped: bool = False


@dataclass
class Usage:
    """What one module did.

    Attributes:
        calls: The arguments of its first few calls, if it is a layer that could be replaced.
        callers: The modules that were running at its last call, from the outermost.
        exposed: Whether other code read its parameters or buffers.
    """

    count: int = 0
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    callers: tuple[nn.Module, ...] = ()
    exposed: bool = False


def observe(model: nn.Module, run: Callable[[], object]) -> dict[nn.Module, Usage]:
    """Return the usage of each module of `model` that `run` calls."""
    observer = _Observer(model)
    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(
                    module.register_forward_pre_hook(observer.enter, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(observer.leave, prepend=True))
        with observer:
            result = run()
    outputs = [output for usage in observer.usage.values() for output in usage.outputs]
    for output in outputs:  # What is still alive was returned or stored, so someone may read it.
        output.escaped = output.tensor() is not None
    del result
    return {module: usage for module, usage in observer.usage.items() if usage.count}


class _Observer(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.usage: dict[nn.Module, Usage] = defaultdict(Usage)
        self._running: list[nn.Module] = []
        self._outputs = WeakIdKeyDictionary()
        self._owners: dict[int, list[nn.Module]] = defaultdict(list)
        for module in model.modules():
            whole = is_attention(module)
            for tensor in (*module.parameters(whole), *module.buffers(whole)):
                self._owners[id(tensor)].append(module)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        usage = self.usage[module]
        usage.count, usage.callers = usage.count + 1, tuple(self._running)
        self._running.append(module)
        replaceable = sparse_class(module) or is_attention(module) or is_max_pool(module)
        if replaceable and usage.count <= _KEPT_CALLS:
            usage.calls.append((args, kwargs))

    def leave(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        self._running.pop()
        if sparse_class(module):
            self._outputs[result] = output = Output(result.dim(), weakref.ref(result))
            self.usage[module].outputs.append(output)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in METADATA:
            map_aggregate((args, kwargs), self._note)
        return func(*args, **kwargs or {})

    def _note(self, value: Any) -> None:
        if isinstance(value, Tensor):
            reader = self._running[-1] if self._running else None
            if output := self._outputs.get(value):
                output.readers.append(reader)
            if reader not in (owners := self._owners.get(id(value), [])):
                for owner in owners:
                    self.usage[owner].exposed = True
