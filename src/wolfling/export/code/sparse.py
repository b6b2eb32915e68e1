"""The step around the sparse kernel: packing its input, and running its ending."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from wolfling.export.arrays import View
from wolfling.export.code.site import Dims, Site, StepFunction, even_groups, is_ragged
from wolfling.export.sizes import product
from wolfling.export.steps import PANEL_CHUNKS, SparseProduct, Store
from wolfling.jit.function import Function
from wolfling.jit.values import (
    F32,
    I32,
    I64,
    Operand,
    Value,
    ceil_div,
    maximum,
    minimum,
    vector,
    where,
)
from wolfling.kernels.sparse.products import each_bundle, multiply_row, write_multiply
from wolfling.kernels.sparse.schedule import BUNDLE


class SparseStep:
    """Cuts the positions into *tiles* of a few vectors, and the outputs into panels of chunks.

    For each tile and panel, it packs a slab of the input at a time, adds the slab's products to the
    sums of each chunk, and at last runs the ending over those sums.
    """

    def __init__(self, f: StepFunction, step: Store, node: SparseProduct) -> None:
        self.f, self.step, self.node = f, step, node
        self.rows, self.floats = range(node.rank - 1), vector(F32, f.lanes)
        self.channel_dim, *self.tap_dims = node.depth_dims
        self.taps = product(node.left.shape[dim] for dim in self.tap_dims)
        self.column_floats = node.pitch * f.lanes
        self.packed = f.start_of(node.scratch)
        self.sums = f.at(self.packed, F32, (1 + node.slab * self.taps) * self.column_floats)

    def write(self) -> None:
        f, node = self.f, self.node
        positions, chunks = f.count(node, self.rows), ceil_div(node.shape[-1], node.chunk)
        vectors = ceil_div(positions, f.lanes)
        tiles = ceil_div(vectors, node.pitch)
        by_tiles = f.shares_positions(positions) | (chunks < f.parts)
        tiles = where(by_tiles, minimum(ceil_div(tiles, f.parts) * f.parts, vectors), tiles)
        own_tiles, own_chunks = f.share(tiles), f.share(chunks)
        first_chunk, end_chunk = (
            where(by_tiles, 0, own_chunks[0]),
            where(by_tiles, chunks, own_chunks[1]),
        )
        f.put(f.convert(0, vector(F32, self.column_floats)), self.packed)
        with (
            f.loop(where(by_tiles, own_tiles[0], 0), where(by_tiles, own_tiles[1], tiles)) as tile,
            f.loop(first_chunk, end_chunk, PANEL_CHUNKS) as panel,
        ):
            low, high = (vectors * (tile + i) // tiles for i in (0, 1))
            self.start, self.stop = low * f.lanes, minimum(high * f.lanes, positions)
            self.depth = high - low
            is_last = tile + 1 == where(by_tiles, own_tiles[1], tiles)
            self.next_tile = where(is_last, 0, self.column_floats)
            panel_end = minimum(panel + PANEL_CHUNKS, end_chunk)
            with f.if_else(bool(node.row_schedule) & (positions == 1)) as (one_row, many):
                with one_row:
                    if node.row_schedule:
                        self.write_row_sums(panel, panel_end)
                with many:
                    self.write_sums(panel, panel_end)
            self.write_ending(panel * node.chunk, minimum(panel_end * node.chunk, node.shape[-1]))

    def write_sums(self, first_chunk: Value, end_chunk: Value) -> None:
        f, node = self.f, self.node
        spans, cells, bundles, offsets = map(f.start_of, node.schedule)
        channels = node.left.shape[self.channel_dim]

        def span_of(chunk: Value) -> list[Value]:
            return [f.get(spans, I64, 3 * chunk + i) for i in range(3)]

        lowest, highest = f.variable(channels), f.variable(0)
        with f.loop(first_chunk, end_chunk) as chunk:
            first, end, _ = span_of(chunk)
            lowest.value, highest.value = minimum(lowest.value, first), maximum(highest.value, end)
        with f.loop(lowest.value, highest.value) as slab:
            self.write_packing(slab * node.slab, minimum((slab + 1) * node.slab, channels))
            with f.loop(first_chunk, end_chunk) as chunk:
                first, end, first_cell = span_of(chunk)
                cell = f.at(cells, I64, 2 * (first_cell + slab - first))
                sums = f.at(
                    self.sums, F32, (chunk - first_chunk) * node.chunk * self.depth * f.lanes
                )
                # The sums start from one "bias", which is the zero that heads the slab.
                arguments = self.packed, sums, f.start_of(node.values), self.packed, slab == first
                for depth in range(1, node.pitch + 1):
                    with f.if_then((first <= slab) & (slab < end) & (self.depth == depth)):
                        f.call(self.multiply(depth), cell, bundles, offsets, *arguments)

    def write_row_sums(self, first_chunk: Value, end_chunk: Value) -> None:
        """One position would waste all lanes but one, so let them run along the nonzeros."""
        f, node = self.f, self.node
        _, cells, bundles, offsets = map(f.start_of, node.row_schedule)
        inputs = f.at(self.sums, F32, PANEL_CHUNKS * node.chunk * self.column_floats)
        f.put(f.convert(0, F32), inputs)
        with f.loop(0, node.left.shape[self.channel_dim]) as channel:
            source = f.address(node.left, ([self.channel_dim], channel))
            f.put(f.get(source, F32), inputs, 1 + channel)
        with (
            f.loop(first_chunk, end_chunk) as chunk,
            each_bundle(f, f.at(cells, I64, 2 * chunk), bundles, offsets) as bundle,
        ):
            sums = multiply_row(f, bundle, inputs, f.start_of(node.values))
            for member in range(BUNDLE):
                output = (chunk - first_chunk) * node.chunk + bundle.row(member)
                f.put(sums.lane(member).to(self.floats), self.sums, output * f.lanes)

    def multiply(self, depth: int) -> Function:
        f = self.f
        return f.shared(
            f"multiply_{depth}",
            lambda: write_multiply(f.module, f.lanes, f.target.registers, depth),
        )

    @contextmanager
    def each_run(self, views: Sequence[View]) -> Iterator[tuple[Site, Dims, Value, Value, Value]]:
        """Loop over the *runs* of the tile, along which all the views step evenly.

        Yield a site, the dimensions of a run, the position of its index 0, and the part of it that
        is in the tile.
        """
        f = self.f
        *outer, inner = even_groups(self.rows, views) or [(0,)]
        length = f.count(self.node, inner)
        with f.loop(self.start // length, ceil_div(self.stop, length)) as run:
            origin = run * length
            site = Site(f).at([dim for group in outer for dim in group], run)
            low, high = maximum(self.start - origin, 0), minimum(self.stop - origin, length)
            yield site, inner, origin - self.start, low, high

    def write_packing(self, first_channel: Value, end_channel: Value) -> None:
        """Copy a slab into aligned vectors. Loads run past a run's ends, as masks may be slow."""
        f, left = self.f, self.node.left
        with (
            self.each_run([left]) as (site, inner, origin, low, high),
            f.loop((origin + low) & -f.lanes, origin + high, f.lanes) as slot,
        ):
            index = f.lane_numbers(f.lanes) + (slot - origin).to(I32)
            is_inside = (index >= low.to(I32)) & (index < high.to(I32))
            stride = site.vector_at(inner, 0, None).lane_stride(left)
            first = f.address(left, *site.indices, (inner, slot - origin))

            channel_stride = f.size(left.strides[self.channel_dim])
            next_tile = self.next_tile * stride - first_channel * channel_stride
            is_last = end_channel == left.shape[self.channel_dim]
            next_slab = where(is_last, next_tile, self.node.slab * channel_stride)

            def copy(is_first: bool) -> None:
                with f.loop(first_channel, end_channel) as channel:
                    source = f.at(first, F32, f.distance(left, [self.channel_dim], channel))
                    f.prefetch(f.at(source, F32, next_slab), level=2)
                    column = 1 + (channel - first_channel) * self.taps
                    homes = f.at(self.packed, F32, column * self.column_floats + slot)
                    for tap in range(self.taps):
                        home = f.at(homes, F32, tap * self.column_floats)
                        address = f.at(source, F32, f.distance(left, self.tap_dims, tap))
                        new = self.load(address, stride, is_inside)
                        old = 0 if is_first else f.get(home, self.floats)
                        f.put(where(is_inside, new, old), home)

            with f.if_else(slot >= origin + low) as (fresh, begun):
                with fresh:
                    copy(True)
                with begun:
                    copy(False)

    def load(self, address: Value, stride: Operand, is_inside: Value) -> Value:
        f = self.f
        if isinstance(stride, int) and stride == 1:
            return f.get(address, self.floats)
        if isinstance(stride, int) and stride == 2:
            return f.get(address, vector(F32, 2 * f.lanes)).shuffle(range(0, 2 * f.lanes, 2))
        return f.get_strided(address, self.floats, stride, is_inside)

    def write_ending(self, first_output: Value, end_output: Value) -> None:
        f, step = self.f, self.step
        own = {id(view) for view in self.node.sources()}
        views = [step.target, *(view for view in step.reads() if id(view) not in own)]
        moving = [v for v in views if v.buffer and v.extent == step.target.extent]
        with (
            self.each_run(views) as (site, inner, origin, low, high),
            f.loop(first_output, end_output) as output,
        ):
            sums = f.at(self.sums, F32, (output - first_output) * self.depth * f.lanes + origin)

            def finish(index: Value, mask: Value | None) -> None:
                here = site.at([len(self.rows)], output).vector_at(inner, index, mask)
                for view in moving:  # The next tile's lines lie too far apart to be foreseen.
                    address = f.address(view, *here.indices)
                    f.prefetch(f.at(address, F32, self.next_tile), view is step.target, 2)
                here.finish(step, f.get(sums, self.floats, index))

            f.each_vector(low, high, f.lanes, finish, is_ragged(f.count(self.node, inner), f.lanes))
