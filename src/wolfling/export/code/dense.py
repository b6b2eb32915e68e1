"""The step around the dense kernel: where its operands lie, and its ending."""

from wolfling.export.code.site import Site, StepFunction, even_groups
from wolfling.export.steps import DenseProduct, Store
from wolfling.jit.values import (
    Value,
    where,
)
from wolfling.kernels.dense import Panels, Rows


def write_dense(f: StepFunction, step: Store, node: DenseProduct) -> None:
    """Threads share out the batch if it is large enough, and else each of its products."""
    left, right, last = node.left, node.right, node.rank - 1
    batch, rows = range(right.rank - 2), range(right.rank - 2, last)
    depth = even_groups(node.depth_dims, [left]) or [()]
    run, outer_depth = depth[-1], [dim for group in depth[:-1] for dim in group]
    count = f.count(node, batch)
    by_batch = (count >= 8 * f.parts) | (count % f.parts == 0)
    first, end = f.share(count)
    part = where(by_batch, 0, f.part), where(by_batch, 1, f.parts)

    with f.loop(where(by_batch, first, 0), where(by_batch, end, count)) as matrix:

        def ending(sums: Value, row: Value, column: Value, mask: Value | None) -> None:
            site = Site(f).at(batch, matrix).at(rows, row)
            site.vector_at([last], column, mask).finish(step, sums)

        windows = Rows(
            start=lambda row: f.address(left, (batch, matrix), (rows, row)),
            length=f.count(left, run),
            step=f.size(left.strides[run[-1]]) if run else 0,
            runs=f.count(left, outer_depth),
            run_offset=lambda index: f.distance(left, outer_depth, index),
        )
        strides = f.size(right.strides[-2]), f.size(node.panel_stride)
        panels = Panels(f.address(right, (batch, matrix)), *strides)
        shape = f.count(node, rows), f.count(left, node.depth_dims), f.count(node, [last])
        node.tile.multiply(f, windows, panels, shape, ending, part, exact_rows=True)
