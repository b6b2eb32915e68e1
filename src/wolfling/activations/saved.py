"""Holds saved tensors as they are until nothing else holds their memory, and then encodes them.

Sooner, codes would only add to that memory. Waiting also settles three other things. What the user
keeps, such as inputs, outputs and weights, is never rounded. No edit in place can come after the
encoding. And every operation that saves the memory is known, so that one encoding serves them all.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor

from wolfling import heap
from wolfling._compat import autograd
from wolfling._compat.tensors import version, without_autocast
from wolfling.activations.encodings import (
    LINEAR,
    PROBABILITIES,
    RECTIFIED,
    RELU_MASK,
    Decoder,
    Encoding,
    Rounding,
)
from wolfling.engine.strides import is_dense

_CHECKS_A_CALL = 32  # Storages. It keeps a long recurrence from taking quadratic time.


class Saved:
    """What one operation has saved in place of a tensor.

    Attributes:
        tensor: The tensor itself, until it has been encoded.
        storage: Its memory's record, which lives as long as something is saved from it.
    """

    def __init__(self, tensor: Tensor, encoding: Encoding, storage: "_Storage") -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.encoding, self.storage, self.version = encoding, storage, version(tensor)

    def unpack(self) -> Tensor:
        if (tensor := self.tensor) is None:
            return self._run.read().as_strided(*self._layout)
        if version(tensor) != self.version:  # Autograd leaves this check to whoever packs.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(tensor.shape)} is at version "
                f"{version(tensor)}; expected version {self.version} instead"
            )
        return tensor

    def let_go(self, run: "_SharedRun", strides: tuple[int, ...], offset: int) -> None:
        """From now on be a view of an encoded run."""
        assert self.tensor is not None
        self._run, self._layout = run, (self.tensor.shape, strides, offset)
        self.tensor = None


class _SharedRun:
    """An encoded run. Once decoded, it is kept until each of its readers has had it."""

    def __init__(self, decode: Decoder, readers: int) -> None:
        self.decode, self.readers = decode, readers
        self._values: Tensor | None = None
        self._reads = 0

    def read(self) -> Tensor:
        values = self._values
        if values is None:
            with torch.no_grad():
                values = self.decode()
            _note_traffic(values)
        self._reads = (self._reads + 1) % self.readers
        self._values = values if self._reads else None
        return values


class _Storage:
    """Some memory, and all that has been saved from it."""

    def __init__(self, memory: torch.UntypedStorage) -> None:
        self.memory: torch.UntypedStorage | None = memory
        self.saved: list[weakref.ref[Saved]] = []

    def encode_if_unused(self, rounding: Rounding) -> bool:
        """Encode what has been saved, unless other tensors hold the memory. Tell which."""
        saved = [one for ref in self.saved if (one := ref())]
        if autograd.tensors_holding(self.memory) > len(saved):
            return False
        self.memory = None
        tensors = {one: one.tensor for one in saved if one.tensor is not None}
        is_edited = any(version(x) != one.version for one, x in tensors.items())
        if not is_edited and len({x.dtype for x in tensors.values()}) == 1:
            with torch.no_grad(), without_autocast():
                _encode(tensors, rounding)
        return True


def _encode(tensors: dict[Saved, Tensor], rounding: Rounding) -> None:
    """Encode views of one storage. If any must stay as it is, they all may."""
    by_encoding: dict[Encoding, dict[Saved, Tensor]] = defaultdict(dict)
    shared = _shared_encodings(tensors)
    for one, tensor in tensors.items():
        by_encoding[shared.get(one.encoding, one.encoding)][one] = tensor
    encoded = []
    for encoding, views in by_encoding.items():
        for run, layouts in _runs(views):
            if (decode := encoding.encode(run, rounding)) is None:
                return
            encoded.append((_SharedRun(decode, len(layouts)), layouts))
            _note_traffic(run)
    for shared_run, layouts in encoded:
        for one, (strides, offset) in layouts.items():
            one.let_go(shared_run, strides, offset)


def _shared_encodings(tensors: dict[Saved, Tensor]) -> dict[Encoding, Encoding]:
    """Say which encodings give way to one that serves several operations."""
    wanted = {one.encoding: tensor for one, tensor in tensors.items()}
    for encoding, result in wanted.items():
        if result.nbytes != result.untyped_storage().nbytes():  # It says nothing of the rest.
            continue
        if encoding == PROBABILITIES:
            return {LINEAR: PROBABILITIES}
        # float16 lacks the tiny number that `RECTIFIED` keeps a positive one above.
        if encoding == RELU_MASK and LINEAR in wanted and result.dtype != torch.float16:
            return {LINEAR: RECTIFIED, RELU_MASK: RECTIFIED}
    return {}


_Layouts = dict[Saved, tuple[tuple[int, ...], int]]
"""The strides and the offset of each view of a run."""


def _runs(views: dict[Saved, Tensor]) -> list[tuple[Tensor, _Layouts]]:
    """Cover views of one storage with runs that hold no more numbers than they or it do."""
    alike: dict[Hashable, dict[Saved, Tensor]] = defaultdict(dict)
    for one, x in views.items():
        extent = x.numel() if is_dense(x) else (x.shape, x.stride())
        alike[x.storage_offset(), extent][one] = x
    examples = [next(iter(group.values())) for group in alike.values()]
    size = examples[0].untyped_storage().nbytes() // examples[0].itemsize
    if sum(x.numel() for x in examples) > size:  # They overlap, or repeat their numbers.
        layouts = {one: (x.stride(), int(x.storage_offset())) for one, x in views.items()}
        return [(examples[0].as_strided((size,), (1,), 0), layouts)]

    runs = []
    for example, group in zip(examples, alike.values(), strict=True):
        if is_dense(example):
            layouts = {one: (x.stride(), 0) for one, x in group.items()}
        else:
            example = example.clone()  # Which closes its gaps.
            layouts = dict.fromkeys(group, (example.stride(), 0))
        runs.append((example.as_strided((example.numel(),), (1,)), layouts))
    return runs


def _note_traffic(run: Tensor) -> None:
    if run.is_cpu:
        heap.limit_slack(run.nbytes)


class Pending:
    """The storages that have yet to be encoded. It does not keep them alive."""

    def __init__(self, rounding: Rounding) -> None:
        self.rounding = rounding
        self._storages = weakref.WeakValueDictionary[int, _Storage]()
        self._credit = 0

    def add(self, tensor: Tensor, encoding: Encoding) -> Saved:
        memory = tensor.untyped_storage()
        key = autograd.identity_of(memory)
        if (storage := self._storages.get(key)) is None:
            storage = self._storages[key] = _Storage(memory)
        saved = Saved(tensor, encoding, storage)
        storage.saved.append(weakref.ref(saved))
        return saved

    def encode_unused(self, thoroughly: bool) -> None:
        """Encode what only autograd holds. Unless `thoroughly`, a long list is put off."""
        self._credit += _CHECKS_A_CALL
        if thoroughly or self._credit >= len(self._storages):
            self._credit = 0
            for key, storage in list(self._storages.items()):
                if storage.encode_if_unused(self.rounding):
                    del self._storages[key]
