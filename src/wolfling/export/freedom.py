"""Decides which sizes to leave free, and finds inputs to trace the model with."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.export import Dim

from wolfling.export.errors import ExportError
from wolfling.export.graph import Graph
from wolfling.export.signature import Axis, Signature, resized
from wolfling.export.sizes import is_fixed
from wolfling.model.comparing import outputs_of


class Freedom(NamedTuple):
    """What `Trace` takes: inputs without a free size of 1, the free axes, and their ties."""

    tensors: list[Tensor]
    free: list[Axis]
    ties: list[list[Axis]]


def freedoms(
    model: nn.Module, signature: Signature, requests: Mapping[Axis, Any]
) -> Iterator[Freedom]:
    """Yield choices to try: each first axis free, only those above 1, and only those requested."""
    tensors = signature.tensors

    def size(axis: Axis) -> int:
        return tensors[axis[0]].shape[axis[1]]

    def runs(inputs: Sequence[Tensor]) -> bool:
        try:
            outputs_of(model, signature.example_with(inputs))
        except Exception:
            return False
        return True

    asked = [axis for axis, request in requests.items() if request != Dim.STATIC]
    first = [(n, 0) for n, x in enumerate(tensors) if x.dim() and len(x) and (n, 0) not in requests]
    choices = ([*first, *asked], [*(axis for axis in first if size(axis) > 1), *asked], asked)
    for free in map(list, dict.fromkeys(map(tuple, choices))):
        # With a length of 2, `x[1:]` would have the size 1, which torch would fix in turn.
        wider = {axis: 5 if axis[1] else 3 for axis in free if size(axis) < (3 if axis[1] else 2)}
        inputs = resized(tensors, wider)
        if wider and not runs(inputs):
            if free == asked:
                yield Freedom(tensors, free, [])
            continue
        named, alike = defaultdict(list), defaultdict(list)
        for axis in free:
            if isinstance(request := requests.get(axis), Dim):
                named[request.__name__].append(axis)
            else:
                alike[axis[1], inputs[axis[0]].shape[axis[1]]].append(axis)
        ties = list(named.values())
        for (_, length), axes in alike.items():
            if len(axes) > 1:  # Those that cannot change alone, such as tokens and their mask.
                others = (length - 1, length + 1)
                tied = [a for a in axes if not all(runs(resized(inputs, {a: n})) for n in others)]
                ties.append(tied if runs(resized(inputs, dict.fromkeys(tied, length - 1))) else [])
        yield Freedom(inputs, free, [axes for axes in ties if len(axes) > 1])


def apply_requests(graph: Graph, signature: Signature, requests: Mapping[Axis, Any]) -> None:
    """Require the bounds of each `Dim`, and refuse one that the model has fixed."""
    for axis, request in requests.items():
        size, name = graph.inputs[axis[0]].shape[axis[1]], signature.name_of(axis)
        if request == Dim.STATIC:
            continue
        if is_fixed(size):
            if getattr(request, "type", None) != Dim.AUTO.type:
                raise ExportError(
                    f"dynamic_shapes frees {name}, but the model's code fixes it at {size}. Leave "
                    "it out, or keep that size away from int() and from loops in Python."
                )
            continue
        if request.min is not None and request.min > 1:
            graph.require(size >= request.min, f"{name} must be at least {request.min}.")
        if request.max is not None and request.max < 2**31:
            graph.require(size <= request.max, f"{name} must be at most {request.max}.")
