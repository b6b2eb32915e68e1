"""`compress_activations`, and the hooks through which it follows a model's forward pass."""

import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from wolfling import heap
from wolfling._compat import autograd
from wolfling._compat.tensors import is_plain_memory
from wolfling.activations.encodings import Rounding
from wolfling.activations.needs import needs_of
from wolfling.activations.saved import Pending, Saved
from wolfling.model.examples import tensors_in
from wolfling.ranges import check_choice

SMALLEST = 1024
"""The fewest numbers that are worth encoding."""

_SEEN = "wolfling.compress_activations"
_followers: list["_Follower"] = []
"""One for each open handle, the newest last."""
_seeds = weakref.WeakKeyDictionary[nn.Module, random.Random]()
"""Each model's own generator. It outlasts a handle, so a new one on each step rounds afresh."""


def compress_activations(model: nn.Module, bits: int = 8) -> ExitStack:
    """From now on, keep what the model saves for its backward pass in a few bits a number.

    The forward pass is unchanged, and so is the model. An activation is encoded once nothing but
    autograd holds it. It is rounded up or down at random, in blocks of 64 numbers, so the gradient
    has a little more noise and next to no bias. Where only a mask is needed, one bit is kept.
    Weights, inputs and whatever the gradient exponentiates or divides by stay exact.

    With glibc, the process also reuses the memory of freed tensors, and hands it back to the system
    whenever it would otherwise raise the peak.

    Args:
        model: Any module. What `torch.compile` or a checkpoint saves for itself stays as it is.
        bits: 8 or 4. The output of a softmax or a sigmoid takes twice as many.

    Returns:
        A context manager. Leaving it, or calling its `close`, restores ordinary training.
        If several cover one layer, the newest decides its bits.

    Examples:
        >>> model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 1))
        >>> with wf.compress_activations(model, bits=4):
        ...     model(torch.randn(32, 64)).sum().backward()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    bits = check_choice("bits", bits, (8, 4))
    layers = weakref.WeakSet(model.modules())
    seeds = _seeds.setdefault(model, random.Random(torch.initial_seed()))
    follower = _Follower(weakref.ref(model), layers, Rounding(bits, seeds))

    # Hooks on all modules leave the model as it is, so that copying or saving it takes none along.
    hooks = ExitStack()
    if any(param.is_cpu for param in model.parameters()):
        hooks.enter_context(heap.tuned())
    _followers.append(follower)
    hooks.callback(_followers.remove, follower)
    hooks.enter_context(register_module_forward_pre_hook(follower.before))
    hooks.enter_context(register_module_forward_hook(follower.after, always_call=True))
    handle = ExitStack()
    handle.callback(weakref.finalize(model, hooks.close))  # Whichever comes first.
    return handle


class _Follower(threading.local):
    """Follows the forward passes of one thread.

    Attributes:
        first_node: The number of the first node that the model's latest call could make. Earlier
            ones belong to whatever has computed its input.
        functional: The layers within which each function is followed.
        watches: What does so, for those of them that are running.
    """

    def __init__(
        self, model: weakref.ref[nn.Module], layers: weakref.WeakSet[nn.Module], rounding: Rounding
    ) -> None:
        self.model, self.layers, self.first_node = model, layers, 0
        self.pending = Pending(rounding)
        self.functional = weakref.WeakSet(filter(_is_functional, layers))
        self.watches: dict[nn.Module, _AfterEachFunction] = {}

    def before(self, layer: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling() or not self._follows(layer):
            return
        if layer is self.model():
            self.first_node = autograd.next_node_number()
        if layer in self.functional and layer not in self.watches:
            self.watches[layer] = _AfterEachFunction(self.collect).__enter__()

    def after(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self.watches and layer in self.watches:
            self.watches.pop(layer).__exit__(None, None, None)
        if self._follows(layer):
            self.collect(output, thoroughly=layer is self.model())

    def collect(self, output: Any, thoroughly: bool = False) -> None:
        """Take over what has been saved on the way to an output, and encode what is ready."""
        if torch.is_grad_enabled() and self in _followers:
            for node in self._new_nodes(tensors_in(output)):
                self._take_over(node)
            self.pending.encode_unused(thoroughly)

    def _follows(self, layer: nn.Module) -> bool:
        newest = next((one for one in reversed(_followers) if layer in one.layers), None)
        return newest is self and autograd.current_backward() < 0  # Not a checkpoint's rerun.

    def _new_nodes(self, outputs: Iterable[Tensor]) -> Iterator[Any]:
        nodes: list[Any] = [output.grad_fn for output in outputs]
        while nodes:
            node = nodes.pop()
            if node is None or autograd.number_of(node) < self.first_node:
                continue
            if node.next_functions and _SEEN not in node.metadata:
                node.metadata[_SEEN] = True
                yield node
                nodes += [earlier for earlier, _ in node.next_functions]

    def _take_over(self, node: Any) -> None:
        """Put a `Saved` in the place of each tensor that the node can do with less of."""
        needs = needs_of(node)
        if not needs or not autograd.holds_plain_tensors(node):
            return
        for name, need in needs.items():
            tensor = autograd.saved_value(node, name)
            if type(tensor) is not Tensor or tensor.is_nested or tensor.numel() < SMALLEST:
                continue
            if is_plain_memory(tensor) and not tensor.is_meta and (encoding := need(node, tensor)):
                autograd.replace_saved(node, name, self.pending.add(tensor, encoding), Saved.unpack)


def _is_functional(layer: nn.Module) -> bool:
    """Whether a module does the work of several layers by itself, with no hook between them."""
    lists = [
        one for one in layer.children() if isinstance(one, nn.ParameterList | nn.ParameterDict)
    ]
    own = [param for holder in (layer, *lists) for param in holder.parameters(recurse=False)]
    is_torchs = type(layer).__module__.startswith("torch.")
    return not is_torchs and sum(param.ndim > 1 for param in own) > 2


class _AfterEachFunction(TorchFunctionMode):
    """Hands on the result of each of torch's functions that has a gradient."""

    def __init__(self, collect: Callable[[Tensor], None]) -> None:
        self.collect = collect

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.grad_fn is not None:
            self.collect(result)
        return result
