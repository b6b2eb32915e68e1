"""Runs a format in torch's operations, on any device and in pieces of a bounded size."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from wolfling.activations.formats import BLOCK, Format, noise_for


def encode(
    form: Format,
    blocks: Tensor,
    codes: Tensor,
    statistics: Tensor,
    constants: Sequence[float],
    seed: int,
) -> None:
    """Fill in `codes` and `statistics`. Each of the three tensors has a row for each block."""
    for rows in _pieces(blocks):
        x = blocks[rows].to(statistics.dtype)
        if form.statistics:
            gauges = form.gauge(x, *constants)
            least, greatest = gauges.amin(1), gauges.amax(1)
            for column, statistic in enumerate(form.statistics):
                statistics[rows, column] = statistic(least, greatest)
        index = torch.arange(x.numel(), dtype=torch.int32, device=x.device).view_as(x)
        noise = noise_for(index + (seed + rows.start * BLOCK) % 2**31)
        found = form.encode(x, noise, *_columns(statistics[rows]), *constants)
        codes[rows] = _pack(found, form.bits)


def decode(
    form: Format, blocks: Tensor, codes: Tensor, statistics: Tensor, constants: Sequence[float]
) -> None:
    """Fill in `blocks`."""
    numbers = [statistics.new_full((), constant) for constant in constants]
    for rows in _pieces(blocks):
        found = _unpack(codes[rows], form.bits)
        blocks[rows] = form.decode(found, *_columns(statistics[rows]), *numbers)


def _pieces(blocks: Tensor) -> Iterator[slice]:
    """A piece's temporaries should fit a CPU's cache, or little of a GPU's memory."""
    rows = (1 << 16 if blocks.is_cpu else 1 << 22) // BLOCK
    return (slice(start, start + rows) for start in range(0, len(blocks), rows))


def _columns(statistics: Tensor) -> tuple[Tensor, ...]:
    return statistics[..., None].unbind(1)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Return rows of bytes. Codes that share a byte are a row's width of bytes apart."""
    if bits == 16:
        return codes.to(torch.int16).view(torch.uint8)
    packed, *others = codes.to(torch.uint8).chunk(8 // bits, dim=1)
    for number, part in enumerate(others, 1):
        packed = packed | (part << number * bits)
    return packed


def _unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 16:
        return packed.view(torch.int16).int() & 0xFFFF
    return torch.cat([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], 1).int()
