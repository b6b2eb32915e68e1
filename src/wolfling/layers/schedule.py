"""The order in which a kernel reads the nonzeros.

The columns are cut into *blocks*, so that the inputs of one block fit the first-level cache. The
rows are cut into *chunks*, which threads share out. Where a block meets a chunk, the rows are
sorted by their number of nonzeros, and neighbours form *bundles* whose nonzeros are interleaved
and padded to one length. Sorting keeps the padding small, and gives successive loops the same
length, so that the processor predicts their ends.
"""

from typing import NamedTuple

import numpy as np

from wolfling.layers.matrix import Matrix


class Schedule(NamedTuple):
    """Arrays that the kernels read.

    Attributes:
        starts: For each block and chunk, its first bundle and its first nonzero; then both totals.
        bundles: For each bundle, its rows, counted from the start of the chunk, and its length.
        offsets: For each nonzero, where the input that it multiplies lies.
        values: The nonzeros.
        bias: The bias, padded to whole chunks.
    """

    starts: np.ndarray
    bundles: np.ndarray
    offsets: np.ndarray
    values: np.ndarray
    bias: np.ndarray


def make_schedule(
    matrix: Matrix, width: int, offsets: np.ndarray, chunk: int, bundle: int
) -> Schedule:
    """Order a checked matrix of `width` columns.

    Args:
        offsets: Where the input of each column of a block lies. Its length is that of a block.
        chunk: Rows in a chunk, a multiple of `bundle`.
        bundle: Rows in a bundle.
    """
    blocks, chunks = -(-width // len(offsets)), -(-len(matrix.bias) // chunk)
    height = chunks * chunk
    block, column = np.divmod(matrix.columns.numpy().astype(np.int32), len(offsets))
    segment = matrix.rows().numpy() * blocks + block  # A row's part of a block. These rise.
    counts = np.bincount(segment, minlength=height * blocks)

    by_block = counts.reshape(chunks, chunk, blocks).transpose(2, 0, 1)
    order = np.argsort(-by_block, kind="stable")
    lengths = np.take_along_axis(by_block, order[..., ::bundle], -1)
    sizes = lengths.astype(np.int64) * bundle
    firsts = np.cumsum(sizes).reshape(sizes.shape) - sizes

    first_of_row = np.empty(order.shape, np.int64)
    in_order = (firsts[..., None] + np.arange(bundle)).reshape(order.shape)
    np.put_along_axis(first_of_row, order, in_order, -1)
    shifts = first_of_row.transpose(1, 2, 0).ravel() - bundle * (np.cumsum(counts) - counts)
    places = shifts[segment] + bundle * np.arange(len(segment))
    placed_offsets, values = np.zeros(sizes.sum(), np.uint16), np.zeros(sizes.sum(), np.float32)
    placed_offsets[places], values[places] = offsets[column], matrix.values.detach().numpy()

    kept = lengths > 0
    kept[0] = True  # The first block starts every row at its bias.
    bundles = np.concatenate([order.reshape(*lengths.shape, bundle), lengths[..., None]], -1)
    totals = np.stack([kept.sum(-1).ravel(), sizes.sum(-1).ravel()], -1)
    return Schedule(
        np.cumsum(np.pad(totals, ((1, 0), (0, 0))), 0, np.int64),
        bundles[kept].astype(np.uint16),
        placed_offsets,
        values,
        np.pad(matrix.bias.detach().numpy(), (0, height - len(matrix.bias))),
    )
