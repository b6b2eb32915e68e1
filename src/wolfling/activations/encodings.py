"""The forms that a saved tensor is kept in.

An encoding takes a *run*, which is a stretch of memory as a vector, and returns what gives that run
back. It returns None if the run is better left as it is. Encodings that are equal share their work.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from wolfling import jit
from wolfling.activations import formats, in_torch
from wolfling.activations.formats import BLOCK, Format

Decoder: TypeAlias = Callable[[], Tensor]


@dataclass(frozen=True)
class Rounding:
    """How many bits a rounded number has, and where its random bits come from."""

    bits: int
    seeds: random.Random


class Encoding(Protocol):
    def encode(self, run: Tensor, rounding: Rounding) -> Decoder | None: ...


class Codes:
    """A run in some format. The numbers after its last full block are kept as they are."""

    def __init__(
        self, run: Tensor, form: Format, constants: Sequence[float] = (), seed: int = 0
    ) -> None:
        count = len(run) // BLOCK
        blocks, self.rest = _blocks(run), run[count * BLOCK :].clone()
        self.form, self.constants = form, constants
        self.codes = run.new_empty((count, BLOCK * form.bits // 8), dtype=torch.uint8)
        precision = torch.promote_types(run.dtype, torch.float32)
        self.statistics = run.new_empty((count, len(form.statistics)), dtype=precision)
        _backend(run).encode(form, blocks, self.codes, self.statistics, constants, seed)

    def decode(self) -> Tensor:
        size = len(self.codes) * BLOCK
        run = self.rest.new_empty(size + len(self.rest))
        _backend(run).decode(self.form, _blocks(run), self.codes, self.statistics, self.constants)
        if len(self.rest):
            run[size:] = self.rest
        return run


def _blocks(run: Tensor) -> Tensor:
    return run.as_strided((len(run) // BLOCK, BLOCK), (BLOCK, 1))


def _backend(run: Tensor) -> ModuleType:
    if run.is_cpu and jit.available():
        from wolfling.activations import fused  # It needs llvmlite.

        if fused.takes(run):
            return fused
    return in_torch


@dataclass(frozen=True)
class Rounded:
    """Each number, rounded without bias.

    Attributes:
        format_for: Gives the format that has some number of bits.
        width: How many times the usual bits it takes.
    """

    format_for: Callable[[int], Format]
    width: int = 1

    def encode(self, run: Tensor, rounding: Rounding) -> Decoder | None:
        form = self.format_for(self.width * rounding.bits)
        if form.bits >= 8 * run.itemsize:
            return None
        return Codes(run, form, seed=rounding.seeds.getrandbits(31)).decode


LINEAR = Rounded(formats.linear)
RECTIFIED = Rounded(formats.rectified)
PROBABILITIES = Rounded(formats.probability, width=2)


@dataclass(frozen=True, eq=False)
class Standardised:
    """A norm's input, rounded once the norm's own statistics have been taken out of it.

    Otherwise a channel that hardly varies would share its steps with a neighbour that does, and the
    backward pass would divide that error by the channel's small deviation.

    Attributes:
        shape: The input's, with `strides`. The statistics broadcast to it.
    """

    shape: torch.Size
    strides: tuple[int, ...]
    mean: Tensor
    inverse_deviation: Tensor

    def encode(self, run: Tensor, rounding: Rounding) -> Decoder | None:
        if len(run) != self.shape.numel():
            return None
        scores = torch.empty_like(run)
        torch.sub(self._shaped(run), self.mean, out=self._shaped(scores))
        self._shaped(scores).mul_(self.inverse_deviation)
        decode_scores = LINEAR.encode(scores, rounding)
        assert decode_scores

        def decode() -> Tensor:
            run = decode_scores()
            x = self._shaped(run)
            torch.addcdiv(self.mean, x, self.inverse_deviation, out=x)
            return run

        return decode

    def _shaped(self, run: Tensor) -> Tensor:
        return run.as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Between:
    """Only whether each number lies strictly between two bounds, which is one bit.

    Attributes:
        is_never_below: Whether no number is below `low`.
    """

    low: float
    high: float | None = None
    is_never_below: bool = False

    def encode(self, run: Tensor, rounding: Rounding) -> Decoder | None:
        high = math.nan if self.high is None else self.high  # No number is at or beyond a NaN.
        inside = math.inf if self.high is None else (self.low + self.high) / 2
        if self.high is not None and not math.isfinite(inside):
            return None
        return Codes(run, formats.MASK, (self.low, high, inside, -math.inf)).decode


@dataclass(frozen=True)
class TwoValued:
    """A mask, exactly. It is boolean, or holds zero and one positive number as dropout's does."""

    def encode(self, run: Tensor, rounding: Rounding) -> Decoder | None:
        if run.dtype == torch.bool:
            return Codes(run, formats.MASK, (0.0, math.nan, 1.0, 0.0)).decode
        if not run.is_cpu:  # Looking would wait for the device, where dropout's masks are boolean.
            return None
        first = run[:1024]
        least, greatest = map(float, first.aminmax())
        if least != 0 or ((first != 0) & (first != greatest)).any():
            return None
        codes = Codes(run, formats.CHECKED_MASK, (0.0, math.nan, greatest, 0.0))
        if codes.statistics.any():
            return None
        codes.form, codes.statistics = formats.MASK, codes.statistics.new_empty(len(codes.codes), 0)
        return codes.decode


@dataclass(frozen=True, eq=False)
class WindowIndices:
    """Max pooling's indices, each as its distance from the start of its window.

    Attributes:
        shape: The indices', with `strides`.
        starts: The index of each window's first position.
        reach: The largest distance.
    """

    shape: torch.Size
    strides: tuple[int, ...]
    starts: Tensor
    reach: int

    def encode(self, run: Tensor, rounding: Rounding) -> Decoder | None:
        if len(run) != self.shape.numel() or self.reach >= 2**15:
            return None
        dtype = torch.uint8 if self.reach < 2**8 else torch.int16
        distances = (run.as_strided(self.shape, self.strides) - self.starts).to(dtype)

        def decode() -> Tensor:
            run = self.starts.new_empty(self.shape.numel())
            run.as_strided(self.shape, self.strides).copy_(distances).add_(self.starts)
            return run

        return decode


@dataclass(frozen=True)
class ShapeOnly:
    """Nothing but its size."""

    def encode(self, run: Tensor, rounding: Rounding) -> Decoder | None:
        size, dtype, device = len(run), run.dtype, run.device
        return lambda: torch.empty(size, dtype=dtype, device=device)


TWO_VALUED, SHAPE_ONLY = TwoValued(), ShapeOnly()
RELU_MASK = Between(0.0, is_never_below=True)
