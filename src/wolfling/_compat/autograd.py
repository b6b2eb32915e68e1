"""Private parts of autograd: the nodes of its graph, and the backward pass that is running."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction


def operation_of(node: Any, numbered: bool = False) -> str:
    """Return `"Mul"` for a `MulBackward0`, or `"Mul0"` if `numbered`, and `""` for a custom one."""
    if isinstance(node, BackwardCFunction):
        return ""
    name, _, number = type(node).__name__.rpartition("Backward")
    return name + number if numbered or not name else name


def next_node_number() -> int:
    """Return the number that this thread's next node will have. They count up."""
    return torch.autograd._get_sequence_nr()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def saved_value(node: Any, name: str | int) -> Any:
    """Return a tensor or an option that a node has saved, or None. A custom one numbers them."""
    if isinstance(name, int):
        return node.saved_tensors[name]
    return getattr(node, f"_saved_{name}", None)


def holds_plain_tensors(node: Any) -> bool:
    """Whether a node's saved tensors can be read, and no hook such as a checkpoint's has any."""
    try:
        is_custom = isinstance(node, BackwardCFunction)
        names = range(len(node._raw_saved_tensors)) if is_custom else _saved_names(node.__class__)
        if any(_slot(node, name).unpack_hook for name in names):
            return False
        for name in names:
            saved_value(node, name)
    except RuntimeError:  # One has been freed, or edited in place, as the backward pass will say.
        return False
    return True


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(kind) if "_raw_saved_" in name]


def _slot(node: Any, name: str | int) -> Any:
    if isinstance(name, int):
        return node._raw_saved_tensors[name]
    return getattr(node, f"_raw_saved_{name}")


def replace_saved(node: Any, name: str | int, packed: Any, unpack: Callable[[Any], Any]) -> None:
    """Make a node drop a saved tensor, and call `unpack(packed)` when it needs it."""
    _slot(node, name).register_hooks(lambda tensor: packed, unpack)


def identity_of(storage: Any) -> int:
    return storage._cdata


def tensors_holding(storage: Any) -> int:
    """Count the tensors that use a storage, which Python's object for it is not among."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def current_backward() -> int:
    """Return a number for the running backward pass, a nested one too, or -1 outside of any."""
    return torch._C._current_graph_task_id()


def is_reentrant() -> bool:
    """Whether the running backward pass is inside another, or may start one of its own."""
    return bool(_running_nodes()) or any(map(_may_reenter, _nodes_of_running_passes()))


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """Call something once the backward pass that the user has started is over."""
    engine = torch.autograd.Variable._execution_engine
    if not (running := _running_nodes()):
        engine.queue_callback(callback)
        return

    def queue(gradients: object) -> None:  # It runs in the outermost pass, as their nodes do.
        for handle in handles:
            handle.remove()
        engine.queue_callback(callback)

    followers = [node for node, _ in running[-1].next_functions if node is not None]
    handles = [node.register_prehook(queue) for node in followers]


def is_clipping_to_infinity() -> bool:
    """Whether the caller is clipping with no limit, which is how some measure a norm."""
    frames = _frames(inspect.currentframe(), "torch.nn.utils.clip_grad")
    return any(frame.f_locals.get("max_norm") == math.inf for frame in frames)


def _frames(frame: FrameType | None, module: str) -> Iterator[FrameType]:
    """Yield the frames of a module's code among a frame and its callers."""
    while frame:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back


def _running_nodes() -> list[Any]:
    """Return the custom functions whose `backward` this thread is in, the outermost last."""
    frames = _frames(inspect.currentframe(), "torch.autograd.function")
    owners = (frame.f_locals.get("self") for frame in frames)
    return [owner for owner in owners if isinstance(owner, BackwardCFunction)]


def _nodes_of_running_passes() -> Iterator[Any]:
    """Yield the nodes of every pass. On a GPU, another thread than this one has started it."""
    pending: list[Any] = []
    for innermost in sys._current_frames().values():
        for frame in _frames(innermost, "torch.autograd.graph"):
            roots = frame.f_locals.get("t_outputs", ())
            pending += [root.grad_fn if torch.is_tensor(root) else root.node for root in roots]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [follower for follower, _ in node.next_functions]


def _may_reenter(node: Any) -> bool:
    """Whether a node is a checkpoint of any library's, or has code that calls some `backward`."""
    if not isinstance(node, BackwardCFunction):
        return False
    function = node._forward_cls  # type: ignore[attr-defined]
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    calls_backward = code is not None and "backward" in code.co_names
    return calls_backward or "checkpoint" in function.__name__.lower()
