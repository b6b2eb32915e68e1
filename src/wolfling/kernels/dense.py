"""The dense matrix product: one template for every target and every size.

A *tile* is a few rows by a few vectors of sums, which stay in registers. For each step along the
depth it loads a row of vectors from the right matrix, and multiplies it by one number from each
row of the left. So the left matrix may have any strides. The right one is read in *panels*, each a
tile wide, and `pack` lays those out if it is not already so.

Every size and stride may be a Python integer, or a `Value` that is known only when the code runs.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from wolfling.jit.function import Function
from wolfling.jit.target import Target
from wolfling.jit.values import (
    F32,
    I1,
    I8,
    I64,
    POINTER,
    Operand,
    Value,
    ceil_div,
    fma,
    maximum,
    minimum,
    vector,
    where,
)

Ending: TypeAlias = Callable[[Value, Value, Value, Value | None], None]
"""`ending(sums, row, column, mask)` finishes a vector of sums and stores it.

The mask is None unless some lanes lie past the last column.
"""

_MOST_ROWS = 8  # Each needs a register for its address.
_BLOCK_TILES = 36  # The tiles that share a block of a panel. Their sums wait on the stack.
_BLOCK_DEPTH = 768  # A block of a panel, and the next, stay in the second-level cache.


class Matrix(NamedTuple):
    """Floats in memory. Strides count floats."""

    pointer: Value
    row_stride: Operand
    column_stride: Operand = 1

    def transposed(self) -> "Matrix":
        return Matrix(self.pointer, self.column_stride, self.row_stride)


class Rows(NamedTuple):
    """A left matrix whose rows lie anywhere, each in several runs, like a convolution's windows.

    Attributes:
        start: Gives the address of a row.
        length: The numbers in a run, which are `step` apart.
        run_offset: Gives the distance of a run from the start of its row.
    """

    start: Callable[[Value], Value]
    length: Operand
    step: Operand = 1
    runs: Operand = 1
    run_offset: Callable[[Value], Operand] = lambda run: 0


class Panels(NamedTuple):
    """A right matrix. Each row must be readable up to the end of its last vector."""

    pointer: Value
    row_stride: Operand
    panel_stride: Operand


@dataclass(frozen=True)
class Tile:
    """The shape of a tile, which writes the products that use it."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def choose(cls, target: Target, columns: int | None = None) -> "Tile":
        """Return the tile that loads least for each product, on a matrix of about that width."""
        vectors = target.registers // 8
        if columns is not None:
            needed = max(1, ceil_div(columns, target.lanes))
            vectors = ceil_div(needed, ceil_div(needed, vectors))
        rows = (target.registers - vectors - 1) // vectors
        return cls(min(rows, _MOST_ROWS), vectors, target.lanes)

    @property
    def width(self) -> int:
        """The columns in a panel."""
        return self.vectors * self.lanes

    def in_place(self, right: Matrix) -> Panels:
        """Read a matrix with adjacent columns where it lies. Packing pays if it exceeds a cache."""
        return Panels(right.pointer, right.row_stride, self.width)

    def packed(self, pointer: Value, depth: Operand) -> Panels:
        """Describe the memory that `pack` fills: `depth × width` floats for each panel."""
        return Panels(pointer, self.width, depth * self.width)

    def pack(
        self, f: Function, right: Matrix, depth: Operand, columns: Operand, panels: Panels
    ) -> None:
        """Copy a matrix of any strides into panels, with zeros to the end of the last vector."""
        with f.loop(0, columns, self.width) as first, f.loop(0, depth) as row:
            source = f.at(right.pointer, F32, row * right.row_stride)
            start = first // self.width * panels.panel_stride + row * panels.row_stride

            def copy(column: Value, mask: Value | None) -> None:
                address = f.at(source, F32, column * right.column_stride)
                floats = f.get_strided(address, vector(F32, self.lanes), right.column_stride, mask)
                f.put(floats, panels.pointer, start + column - first)

            f.each_vector(first, minimum(first + self.width, columns), self.lanes, copy)

    def multiply(
        self,
        f: Function,
        left: Matrix | Rows,
        right: Panels,
        shape: tuple[Operand, Operand, Operand],
        ending: Ending,
        part: tuple[Operand, Operand] = (0, 1),
        exact_rows: bool = False,
    ) -> None:
        """Write the loops of `left @ right`, which hand each vector of the result to `ending`.

        Args:
            shape: The rows, depth and columns. The depth is at least 1.
            part: `(i, n)` computes only the i-th of n even parts, as one of n threads.
            exact_rows: Compile a tile for each number of rows that may be left over. Otherwise
                the last row is repeated to fill a tile, which compiles sooner.
        """
        rows, depth, columns = shape
        if isinstance(left, Matrix):
            pointer, row_stride, step = left
            left = Rows(lambda row: f.at(pointer, F32, row * row_stride), depth, step)
        heights = _sizes(rows, self.rows) if exact_rows else [self.rows]
        loops = _Loops(self, f, left, right, columns, ending, heights)
        (low, high), (first, last) = self._share(rows, columns, *part)
        tiles = ceil_div(high - low, self.rows)
        block = ceil_div(tiles, maximum(ceil_div(tiles, _BLOCK_TILES), 1)) * self.rows
        with f.loop(low, high, maximum(block, 1)) as top, f.loop(first, last) as panel:
            loops.write_panel(top, minimum(top + block, high), panel)

    def _share(
        self, rows: Operand, columns: Operand, part: Operand, parts: Operand
    ) -> tuple[tuple[Operand, Operand], tuple[Operand, Operand]]:
        """Return a part's rows and panels. Cut the longer side, so that less is read twice."""
        tiles, panels = ceil_div(rows, self.rows), ceil_div(columns, self.width)
        is_even = (panels % parts == 0) | (panels >= 8 * parts)
        by_panels = (is_even & (columns >= rows)) | (tiles < parts)
        low, high = (minimum(tiles * (part + i) // parts * self.rows, rows) for i in (0, 1))
        first, last = (panels * (part + i) // parts for i in (0, 1))
        return (
            (where(by_panels, 0, low), where(by_panels, rows, high)),
            (where(by_panels, first, 0), where(by_panels, last, panels)),
        )


class _Loops:
    """The loops over one panel: blocks of its depth, then tiles, then the pieces of a block.

    A *piece* is as much of a run as fits in a block, and takes one call of a tile's function.
    """

    def __init__(
        self,
        tile: Tile,
        f: Function,
        left: Rows,
        right: Panels,
        columns: Operand,
        ending: Ending,
        heights: list[int],
    ) -> None:
        self.tile, self.f, self.left, self.right = tile, f, left, right
        self.columns, self.ending, self.heights = columns, ending, heights
        self.widths = _sizes(ceil_div(columns, tile.lanes), tile.vectors)
        self.pieces_in_run = ceil_div(left.length, _BLOCK_DEPTH)
        self.piece = ceil_div(left.length, self.pieces_in_run)
        self.pieces = left.runs * self.pieces_in_run
        self.pieces_in_block = minimum(_BLOCK_DEPTH // self.piece, self.pieces)
        self.sums = f.array(vector(F32, tile.lanes), _BLOCK_TILES * tile.rows * tile.vectors)

    def write_panel(self, top: Value, bottom: Value, panel: Value) -> None:
        f, tile = self.f, self.tile
        first_column = panel * tile.width
        columns = minimum(self.columns - first_column, tile.width)
        weights = f.at(self.right.pointer, F32, panel * self.right.panel_stride)
        tiles = ceil_div(bottom - top, tile.rows)
        with f.loop(0, self.pieces, self.pieces_in_block) as first, f.loop(0, tiles) as turn:
            last, row = minimum(first + self.pieces_in_block, self.pieces), top + turn * tile.rows
            rows = minimum(bottom - row, tile.rows)
            must_wait = self.pieces > self.pieces_in_block
            sums = f.at(self.sums, F32, where(must_wait, turn * tile.rows * tile.width, 0))
            starts = [self.left.start(minimum(row + i, bottom - 1)) for i in range(tile.rows)]
            with f.loop(first, last) as piece:
                self.write_piece(piece, starts, weights, sums, (rows, columns), (turn, tiles))
            with f.if_then(last == self.pieces):
                self.write_ending(sums, row, rows, first_column, columns)

    def write_piece(
        self,
        piece: Value,
        starts: list[Value],
        weights: Value,
        sums: Value,
        shape: tuple[Value, Value],
        turn: tuple[Value, Value],
    ) -> None:
        f, left, stride = self.f, self.left, self.right.row_stride
        run, start = piece // self.pieces_in_run, piece % self.pieces_in_run * self.piece
        length = minimum(left.length - start, self.piece)
        offset = left.run_offset(run) + start * left.step
        weights = f.at(weights, F32, (run * left.length + start) * stride)
        # Weights come from main memory, so each tile fetches its share of the next block.
        pace = minimum(ceil_div(4 * self.tile.width, turn[1]), 64)
        ahead = f.at(weights, F32, self.pieces_in_block * self.piece * stride)
        ahead = f.at(ahead, I8, turn[0] * pace * length)
        shared = sums, piece > 0, length, weights, stride, ahead, pace, left.step
        starts = [f.at(address, F32, offset) for address in starts]
        for height in _cases(f, shape[0], self.heights):
            for width in _cases(f, ceil_div(shape[1], self.tile.lanes), self.widths):
                f.call(_tile_function(f, self.tile, height, width), *shared, *starts[:height])

    def write_ending(
        self, sums: Value, top: Value, rows: Value, first_column: Value, columns: Value
    ) -> None:
        f, tile = self.f, self.tile
        with f.loop(0, rows) as row:

            def finish(column: Value, mask: Value | None) -> None:
                floats = f.get(sums, vector(F32, tile.lanes), row * tile.width + column)
                self.ending(floats, top + row, first_column + column, mask)

            is_ragged = not isinstance(self.columns, int) or self.columns % tile.lanes > 0
            f.each_vector(0, columns, tile.lanes, finish, is_ragged)


def _sizes(count: Operand, most: int) -> list[int]:
    """The sizes that occur when `count` is cut into parts of `most`, smallest first."""
    if isinstance(count, int):
        return sorted({min(count, most), count % most} - {0})
    return list(range(1, most + 1))


def _cases(f: Function, size: Value, choices: Iterable[int]) -> Iterator[int]:
    """Yield each choice, inside a branch that runs if it is the least that holds `size`."""
    below = 0
    for choice in choices:
        with f.if_then((size > below) & (size <= choice)):
            yield choice
        below = choice


def _tile_function(caller: Function, tile: Tile, rows: int, vectors: int) -> Function:
    """Return the innermost loop, which every product of a module shares."""
    name = f"tile_{rows}x{vectors}_of_{tile.width}"

    def write() -> Function:
        types = POINTER, I1, I64, POINTER, I64, POINTER, I64, I64, *[POINTER] * rows
        f = Function(caller.module, name, *types)
        sums, resumes, depth, right, stride, ahead, pace, step, *left = f.args
        floats = vector(F32, tile.lanes)
        homes = [row * tile.width + j * tile.lanes for row in range(rows) for j in range(vectors)]
        totals = [f.variable(0, floats) for _ in homes]
        with f.if_then(resumes):
            for home, total in zip(homes, totals, strict=True):
                total.value = f.get(sums, floats, home)
        with f.loop(0, depth) as k:
            f.prefetch(f.at(ahead, I8, k * pace), level=2)
            line, offset = f.at(right, F32, k * stride), k * step
            operands = [f.get(line, floats, j * tile.lanes) for j in range(vectors)]
            for row, start in enumerate(left):
                number = f.get(start, F32, offset).to(floats)
                for operand, total in zip(operands, totals[row * vectors :], strict=False):
                    total.value = fma(number, operand, total.value)
        for home, total in zip(homes, totals, strict=True):
            f.put(total.value, sums, home)
        return f.finish(internal=True)

    return caller.shared(name, write)
