"""Take batches apart into their examples, and put examples together again."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.model.comparing import difference, outputs_of, tolerance_for
from wolfling.model.examples import Example, mapped


def parts(batch: Example) -> list[Tensor]:
    """Return the tensors that `mapped` reaches, in its order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(batch, note)
    return found


def is_plain(batch: Any) -> bool:
    """Tell whether a batch holds only dense tensors, numbers and strings, in any containers."""
    if isinstance(batch, Mapping):
        return all(map(is_plain, batch.values()))
    if type(batch) in (list, tuple):
        return all(map(is_plain, batch))
    if isinstance(batch, Tensor):
        return batch.layout == torch.strided and not batch.is_nested
    return isinstance(batch, int | float | str | None)


def count(batch: Example, axis: int | None) -> int:
    """Return the number of examples. A batch without an axis counts as one."""
    return 1 if axis is None else parts(batch)[0].shape[axis]


def select(batch: Example, axis: int | None, indices: Tensor) -> Example:
    """Return a copy of some examples."""
    if axis is None:
        return mapped(batch, lambda tensor: tensor.detach().clone())
    before: tuple[Any, ...] = (slice(None),) * axis
    return mapped(batch, lambda tensor: tensor.detach()[(*before, indices.to(tensor.device))])


def join(batches: Sequence[Example], axis: int) -> Example:
    """Concatenate batches of one `form`."""
    columns = zip(*map(parts, batches), strict=True)
    return mapped(batches[0], lambda _: torch.cat(next(columns), axis))


def form(batch: Example, axis: int | None) -> Hashable:
    """Describe all of a batch but its tensors' values and its number of examples."""
    shapes = [(x.dtype, *(n for i, n in enumerate(x.shape) if i != axis)) for x in parts(batch)]
    return repr(mapped(batch, lambda _: None)), *shapes  # type: ignore[arg-type, return-value]


def example_axis(model: nn.Module, batch: Example, of_outputs_too: bool = False) -> int | None:
    """Find the dimension along which the model treats a batch's entries each on their own.

    It is the first or, where time comes first, the second. There is none in a batch of graphs, or
    in one that holds lists of values beside its tensors.

    Args:
        of_outputs_too: Whether each output must have its examples along that same dimension.
    """
    tensors = parts(batch) if is_plain(batch) else []
    for axis in (0, 1):
        lengths = {tensor.shape[axis : axis + 1] for tensor in tensors}
        if len(lengths) == 1 and all(lengths):
            with suppress(Exception):  # The model may refuse a part of its batch in any way.
                if axes := _output_axes(model, batch, axis):
                    return None if of_outputs_too and axes != {axis} else axis
    return None


def _output_axes(model: nn.Module, batch: Example, axis: int) -> set[int]:
    """Return the outputs' axes of examples, if the last of three gives the same on its own."""
    indices = torch.arange(3) % count(batch, axis)
    together, alone = (
        [x for x in outputs_of(model, select(batch, axis, some)) if x.ndim]
        for some in (indices, indices[2:])
    )
    last, axes = [], set()
    for both, one in zip(together, alone, strict=True):
        differing = [i for i, size in enumerate(both.shape) if size != one.shape[i]]
        if len(differing) != 1:
            return set()
        axes.add(differing[0])
        last.append(both.chunk(3, differing[0])[2])
    return set() if difference(last, alone, 10 * tolerance_for(model)) else axes
