"""A model's inputs and outputs as flat lists of tensors, and the sizes that are to be free."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from wolfling.export.errors import ExportError
from wolfling.model.examples import Example, mapped

Axis = tuple[int, int]
"""The number of an input tensor, and one of its dimensions."""


def flatten(value: Any, name: str, found: list[tuple[str, Tensor]]) -> Any:
    """Append the tensors in a value to `found`, and return the tree that `runtime` describes.

    An attention cache is left out, as only the model itself can read it.
    """
    if isinstance(value, Tensor):
        found.append((name, value))
        return len(found) - 1
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        pairs = [(k if isinstance(k, int) else str(k), v) for k, v in value.items()]
        kept = [(key, part) for key, part in pairs if not _is_cache(part)]
        return {"dict": [[key, flatten(part, f"{name}[{key!r}]", found)] for key, part in kept]}
    if isinstance(value, tuple | list):
        parts = [part for part in value if not _is_cache(part)]
        return {"tuple": [flatten(part, f"{name}[{i}]", found) for i, part in enumerate(parts)]}
    if value is None or isinstance(value, bool | int | float | str):
        return {"value": value}
    raise ExportError(
        f"{name} is a {type(value).__name__}. export takes tensors, numbers and strings, in tuples "
        "and dicts. Convert it to a tensor, or wrap the model in a module that does."
    )


def _is_cache(value: Any) -> bool:
    return type(value).__name__.endswith("Cache")


class Signature:
    """How a model is called.

    Attributes:
        arguments: The tree of each argument, in the order of the model's `forward`.
        names: The name of each input tensor.
        tensors: The example's input tensors.
    """

    def __init__(self, model: nn.Module, example: Example) -> None:
        parameters = _parameter_names(model)
        if isinstance(example, Mapping):
            keys = [key for key in dict.fromkeys([*parameters, *example]) if key in example]
            self._example: Any = {key: example[key] for key in keys}
            values = self._example
        else:
            self._example = example if type(example) is tuple else (example,)
            names = [
                *parameters,
                *(f"input{i}" for i in range(len(parameters), len(self._example))),
            ]
            values = dict(zip(names, self._example, strict=False))
        found: list[tuple[str, Tensor]] = []
        self.arguments = {name: flatten(value, name, found) for name, value in values.items()}
        self.names, self.tensors = [name for name, _ in found], [_plain(x) for _, x in found]
        if not found or len(found) != len(self._tensors_in(self._example)):
            raise ExportError("The example must hold tensors, alone or in plain tuples and dicts.")

    def example_with(self, tensors: Sequence[Tensor]) -> Example:
        remaining = iter(tensors)
        return mapped(self._example, lambda _: next(remaining))

    def tensors_of(self, batch: Any) -> list[Tensor]:
        """Return the inputs in a batch, which may also hold labels."""
        if isinstance(self._example, Mapping):
            batch = batch[0] if isinstance(batch, list | tuple) else batch
            batch = [batch.get(key) for key in self._example] if isinstance(batch, Mapping) else ()
        tensors = self._tensors_in(batch)[: len(self.tensors)]
        if len(tensors) != len(self.tensors):
            raise ExportError(f"Each batch of data must hold the inputs {', '.join(self.names)}.")
        return [_plain(tensor) for tensor in tensors]

    @staticmethod
    def _tensors_in(value: Any) -> list[Tensor]:
        tensors: list[Any] = []
        mapped(value, tensors.append)  # type: ignore[arg-type]
        return tensors

    def requests(self, dynamic_shapes: Any) -> dict[Axis, Any]:
        """Return the `Dim` of each axis that `dynamic_shapes` names, in torch's notation."""
        is_one_spec = isinstance(dynamic_shapes, Mapping) and int in map(type, dynamic_shapes)
        if is_one_spec and len(self.arguments) == 1:
            dynamic_shapes = (dynamic_shapes,)
        trees = {"dict": list(self.arguments.items())}
        return dict(self._requests_in(trees, dynamic_shapes))

    def _requests_in(self, tree: Any, spec: Any) -> Iterator[tuple[Axis, Any]]:
        if spec is None:
            return
        if not isinstance(spec, Mapping | tuple | list):
            raise ValueError(
                "dynamic_shapes is written as for torch.export, such as "
                f"{{{self.names[0]!r}: {{1: torch.export.Dim.DYNAMIC}}}}, but it holds {spec!r}."
            )
        pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
        if isinstance(tree, int):
            rank = self.tensors[tree].dim()
            for dim, request in pairs:
                if not isinstance(dim, int) or not -rank <= dim < rank:
                    raise ValueError(f"dynamic_shapes: '{self.names[tree]}' has no axis {dim!r}.")
                if not isinstance(request, Dim | type(Dim.AUTO) | int | None):
                    raise ValueError(f"dynamic_shapes takes torch.export.Dim, not {request!r}.")
                if request is not None:
                    yield (tree, dim % rank), Dim.STATIC if isinstance(request, int) else request
            return
        parts = dict(tree.get("dict") or enumerate(tree.get("tuple", ())))
        parts = parts if isinstance(spec, Mapping) else dict(enumerate(parts.values()))
        for key, part in pairs:
            if key not in parts:
                raise ValueError(f"dynamic_shapes names {key!r}, which is not among {[*parts]}.")
            yield from self._requests_in(parts[key], part)

    def name_of(self, axis: Axis) -> str:
        return f"{self.names[axis[0]]}.shape[{axis[1]}]"


def _parameter_names(model: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _plain(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def resized(tensors: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Cut or repeat inputs to other sizes. Repeated floats are scaled, so that they differ."""
    results = list(tensors)
    for (number, dim), size in sizes.items():
        x = results[number].movedim(dim, -1)
        turn, index = (f(torch.arange(size), x.shape[-1]) for f in (torch.floor_divide, torch.fmod))
        x = x[..., index] * (0.9**turn if x.is_floating_point() else torch.ones_like(turn).to(x))
        results[number] = x.movedim(-1, dim).contiguous()
    return results
