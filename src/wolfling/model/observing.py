"""Watch a model run: the calls of its layers, and who reads each layer's tensors."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wolfling.model.examples import mapped, tensors_in
from wolfling.model.layers import Kind, kind_of
from wolfling.model.operations import Operation, unfused, watching

_KEPT_CALLS = 4


class Arguments(NamedTuple):
    """What a layer's `forward` received, after the layer's own hooks."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first(self) -> Any:
        return [*self.args, *self.kwargs.values()][0]


@contextmanager
def watching_calls(
    layers: Iterable[nn.Module],
    before: Callable[[nn.Module, Arguments], None] | None = None,
    after: Callable[[nn.Module, Any], None] | None = None,
) -> Iterator[None]:
    """Call `before(layer, arguments)` and `after(layer, result)` around each layer's `forward`.

    A layer's own hooks run outside the two. Scripted layers take no hooks, and are passed over.
    """
    with ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, torch.jit.ScriptModule):
                continue
            if before:
                hook = layer.register_forward_pre_hook(
                    lambda layer, *given: before(layer, Arguments(*given)), with_kwargs=True
                )
                hooks.enter_context(hook)
            if after:
                hook = layer.register_forward_hook(
                    lambda layer, _, result: after(layer, result), prepend=True, always_call=True
                )
                hooks.enter_context(hook)
        yield


@dataclass
class Usage:
    """How a run used one layer.

    Attributes:
        count: How often the layer was called.
        calls: Copies of the arguments of its first few calls, if they were asked for.
        lent: Its tensors that were read outside the `forward` of every layer that holds them.
    """

    count: int = 0
    calls: list[Arguments] = field(default_factory=list)
    lent: set[Tensor] = field(default_factory=set)


def observe(
    model: nn.Module, run: Callable[[], object], keep_calls_of: Container[nn.Module] = ()
) -> dict[nn.Module, Usage]:
    """Return how `run`, which calls the model, uses each of its layers, unused ones included."""
    usage = {layer: Usage() for layer in model.modules()}
    holders = _holders(model)
    running: list[nn.Module] = []

    def enter(layer: nn.Module, arguments: Arguments) -> None:
        running.append(layer)
        usage[layer].count += 1
        if layer in keep_calls_of and usage[layer].count <= _KEPT_CALLS:
            usage[layer].calls.append(Arguments(*_cloned(tuple(arguments))))

    def leave(layer: nn.Module, _: Any) -> None:
        if running and running[-1] is layer:  # Not so if one of its own hooks has raised.
            running.pop()

    def note_reads(operation: Operation) -> None:
        for tensor in tensors_in((operation.args, operation.kwargs)):
            held = holders.get(memory_of(tensor), [])
            if not any(layer in running[-1:] for layer, _ in held):
                for layer, own in held:
                    usage[layer].lent.add(own)

    with watching_calls(usage, enter, leave), unfused(), watching(note_reads):
        run()
    return usage


def memory_of(tensor: Tensor) -> int:
    """Identify a tensor's memory, which its views and its `.data` share."""
    is_plain = tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter)
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)


def _holders(model: nn.Module) -> dict[int, list[tuple[nn.Module, Tensor]]]:
    """Return the layers that hold each piece of memory, each with its tensor there."""
    holders = defaultdict(list)
    for layer in model.modules():
        # torch's attention never calls its output projection, but reads that layer's tensors.
        with_children = kind_of(layer) is Kind.ATTENTION
        for tensor in (*layer.parameters(with_children), *layer.buffers(with_children)):
            holders[memory_of(tensor)].append((layer, tensor))
    return holders


def _cloned(arguments: Any) -> Any:
    """Copy the tensors among arguments, which later layers may edit. Repeats stay one object."""
    clones = {tensor: tensor.clone() for tensor in tensors_in(arguments)}
    return mapped(arguments, lambda tensor: clones.get(tensor, tensor))
