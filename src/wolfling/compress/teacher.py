"""A teacher's outputs, which are remembered for each example while they fit in memory."""

import hashlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.compress import batches
from wolfling.compress.divergence import predictions
from wolfling.model.examples import Example, call, probing, tensors_in
from wolfling.model.state import keeping_state

_BYTES = 2**30
_BYTES_PER_ENTRY = 1024


class Teacher:
    """Examples are known by their values. So a loader may shuffle them, or augment them.

    Args:
        first: A batch, which shows whether batches can be taken apart.
        gives_all: Whether to return the model's outputs as they are, and not only its predictions.
            Those are remembered by the batch.
    """

    def __init__(self, model: nn.Module, first: Example, gives_all: bool) -> None:
        self._model, self._gives_all = model, gives_all
        self._axis = None if gives_all else batches.example_axis(model, first, of_outputs_too=True)
        self._known: dict[Hashable, Any] = {}
        self._room = _BYTES

    def __call__(self, batch: Example) -> Any:
        keys = self._keys(batch)
        if keys and all(key in self._known for key in keys):
            if self._axis is None:
                return self._known[keys[0]]
            columns = zip(*(self._known[key] for key in keys), strict=True)
            return [torch.stack(column, self._axis) for column in columns]
        with keeping_state(self._model), probing(self._model):
            output = call(self._model, batch)
            if not self._gives_all:
                output = [tensor.clone() for tensor in predictions(output)]
        self._remember(keys, output)
        return output

    def _remember(self, keys: list[Hashable], output: Any) -> None:
        cache = getattr(getattr(output, "past_key_values", None), "__dict__", None)
        size = sum(x.nbytes for x in tensors_in([output, cache])) + _BYTES_PER_ENTRY * len(keys)
        if not keys or size > self._room:
            return
        self._room -= size
        if (axis := self._axis) is None:
            self._known[keys[0]] = output
        elif all(x.shape[axis : axis + 1] == (len(keys),) for x in output):
            rows = zip(*(x.unbind(axis) for x in output), strict=True)
            self._known.update(zip(keys, rows, strict=False))
        else:  # An example has several rows of the outputs.
            self._axis, self._known, self._room = None, {}, _BYTES

    def _keys(self, batch: Example) -> list[Hashable]:
        """Return a digest of each example, or none if the batch holds more than plain values."""
        tensors, count = batches.parts(batch), batches.count(batch, self._axis)
        if not batches.is_plain(batch) or not count:
            return []
        digests = [hashlib.sha256() for _ in range(count)]
        for tensor in tensors:
            for digest, row in zip(digests, self._bytes(tensor, count), strict=True):
                digest.update(row)
        form = batches.form(batch, self._axis)
        return [(form, digest.digest()) for digest in digests]

    def _bytes(self, tensor: Tensor, count: int) -> Any:
        """Return an array with a row of bytes for each example."""
        ordered = tensor.movedim(self._axis, 0) if self._axis else tensor
        flat = ordered.cpu().contiguous().view(-1)
        return flat.view(torch.uint8).view(count, flat.nbytes // count).numpy()
