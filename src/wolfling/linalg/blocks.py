"""How a matrix's rows are cut into blocks, each with a polar factor of its own."""

from collections.abc import Callable
from typing import NamedTuple

Gain = Callable[[int, int], float]
"""A factor on a result, from the numbers of rows and columns."""


class Blocks(NamedTuple):
    """Equal blocks of at most `most_rows`, of which the last may be short, or else one block."""

    most_rows: int | None
    gain: Gain | None

    def height(self, rows: int) -> int:
        count = -(-rows // self.most_rows) if self.most_rows else 1
        return -(-rows // count)

    def gain_for(self, height: int, columns: int) -> float:
        return self.gain(height, columns) if self.gain else 1.0
