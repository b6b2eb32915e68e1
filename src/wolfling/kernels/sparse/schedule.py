"""The order in which a kernel reads the nonzeros. It depends on their pattern alone.

The columns are cut into *slabs*, so that the inputs of one slab fit the first-level cache. The
rows are cut into *chunks*, which threads share out. Where the two meet is a *cell*. Its rows are
sorted by their number of nonzeros, and neighbours form *bundles* that are padded to one length and
run side by side. Sorting keeps the padding small, and gives successive loops the same length, so
that the processor predicts their ends.

The values stay where they are: within a cell, those of a row are neighbours already. Padding
borrows the values beside them, and multiplies those by the input at offset 0, which is zero.
"""

from typing import NamedTuple

import numpy as np

from wolfling.kernels.sparse.pattern import Pattern

BUNDLE = 4
"""Rows in a bundle."""

BUNDLE_WORDS = 2 * BUNDLE + 1


class Schedule(NamedTuple):
    """Arrays that the kernels read.

    Attributes:
        spans: For each chunk, the first slab in which it has nonzeros, the slab after its last, and
            its first cell. That cell has all the chunk's rows, even those without a nonzero.
        cells: For each cell, its first bundle and its first slot; then both totals.
        bundles: For each bundle, its rows, counted from the start of the chunk; the index of each
            row's first value; and its length.
        offsets: For each *slot*, where the input that it multiplies lies. The slots of a bundle's
            rows are interleaved.
    """

    spans: np.ndarray
    cells: np.ndarray
    bundles: np.ndarray
    offsets: np.ndarray


def make_schedule(
    pattern: Pattern, offsets: np.ndarray, chunk: int, run: int = 1
) -> tuple[Schedule, np.ndarray]:
    """Return the schedule of a valid pattern, and the slot of each of its nonzeros.

    Args:
        offsets: Where the input of each column of a slab lies. Its length is that of a slab.
        chunk: Rows in a chunk, a multiple of `BUNDLE`.
        run: How many slots of one row lie together, a power of two. Lengths are rounded up to it,
            and the pattern must have as many nonzeros as its longest row then has slots.
    """
    slab, column = np.divmod(pattern.columns.astype(np.int32), len(offsets))
    chunk_of, row = np.divmod(pattern.rows(), chunk)
    spans = _spans(slab, np.append(pattern.row_starts[:-1:chunk], pattern.nonzeros))
    cell_count = (spans[:, 1] - spans[:, 0]).sum()

    # A segment is one row's part of one cell.
    segment = ((spans[:, 2] - spans[:, 0])[chunk_of] + slab) * chunk + row
    counts = np.bincount(segment, minlength=cell_count * chunk)
    heads = np.flatnonzero(np.diff(segment, prepend=-1))
    first_values = np.zeros(len(counts), np.int64)
    first_values[segment[heads]] = heads

    order = np.argsort(-counts.reshape(cell_count, chunk), kind="stable")
    members = (order + chunk * np.arange(cell_count)[:, None]).reshape(cell_count, -1, BUNDLE)
    lengths = -(-counts[members[..., 0]] // run) * run
    is_kept = lengths > 0
    is_kept[spans[:, 2]] = True
    totals = np.stack([is_kept.sum(1), BUNDLE * lengths.sum(1)], 1)
    cells = np.cumsum(np.pad(totals, ((1, 0), (0, 0))), 0, np.int64)

    members, lengths = members[is_kept], lengths[is_kept][:, None]
    # At the end of the values, the padding must come before a row's own.
    first_values = np.minimum(first_values[members], pattern.nonzeros - lengths)
    bundles = np.concatenate([members % chunk, first_values, lengths], 1).astype(np.int32)

    first_slots, shifts = np.zeros((2, len(counts)), np.int64)
    first_slots[members] = BUNDLE * (np.cumsum(lengths, 0) - lengths) + run * np.arange(BUNDLE)
    shifts[members] = first_values
    steps = np.arange(pattern.nonzeros) - shifts[segment]
    slots = first_slots[segment] + BUNDLE * steps - (BUNDLE - 1) * (steps & (run - 1))
    slot_offsets = np.zeros(cells[-1, 1], offsets.dtype)
    slot_offsets[slots] = offsets[column]
    return Schedule(spans, cells, bundles, slot_offsets), slots


def _spans(slabs: np.ndarray, chunk_starts: np.ndarray) -> np.ndarray:
    """A chunk of a grouped convolution meets few slabs, and has no cells for the others."""
    parts = np.split(slabs, chunk_starts[1:-1])
    first = np.array([part.min() if len(part) else 0 for part in parts], np.int64)
    end = np.array([part.max(initial=0) + 1 for part in parts], np.int64)
    return np.stack([first, end, np.cumsum(end - first) - (end - first)], 1)
