"""Where a matrix has its nonzeros. Their values are kept apart, as training changes only those."""

from typing import NamedTuple

import numpy as np


class Pattern(NamedTuple):
    """The indices of compressed sparse rows.

    There is a row for each output. A convolution's columns count its input channels, and in each
    channel its taps. Its groups are the squares on a diagonal.

    Attributes:
        columns: The column of each nonzero, which rises along each row.
        row_starts: Where each row starts in `columns`, and then the number of nonzeros.
    """

    columns: np.ndarray
    row_starts: np.ndarray
    width: int

    @classmethod
    def of(cls, is_nonzero: np.ndarray) -> "Pattern":
        """Return the pattern of a matrix of booleans."""
        height, width = is_nonzero.shape
        return cls.from_entries(*np.divmod(np.flatnonzero(is_nonzero), width), height, width)

    @classmethod
    def from_entries(
        cls, rows: np.ndarray, columns: np.ndarray, height: int, width: int
    ) -> "Pattern":
        """Take the row and the column of each nonzero, in order."""
        row_starts = np.searchsorted(rows, np.arange(height + 1)).astype(np.int32)
        return cls(columns.astype(column_type(width)), row_starts, width)

    @property
    def height(self) -> int:
        return len(self.row_starts) - 1

    @property
    def nonzeros(self) -> int:
        return len(self.columns)

    def rows(self) -> np.ndarray:
        """Return the row of each nonzero."""
        return np.repeat(np.arange(self.height), np.diff(self.row_starts))

    def has_groups(self, groups: int) -> bool:
        """Tell whether each of that many groups of rows keeps to its own group of columns."""
        if groups == 1:
            return True
        group_of_row = self.rows() // (self.height // groups)
        return np.array_equal(group_of_row, self.columns.astype(np.int64) // (self.width // groups))

    def check(self) -> None:
        """Raise `ValueError` unless the indices are valid. Kernels rely on it."""
        if fault := self._fault():
            raise ValueError(
                f"The nonzeros do not fit a {self.height} × {self.width} matrix: {fault}."
            )

    def _fault(self) -> str:
        starts = self.row_starts.astype(np.int64)
        if self.height < 1 or self.width < 1:
            return "it has no entries"
        if starts[0] != 0 or starts[-1] != self.nonzeros or (np.diff(starts) < 0).any():
            return "row_starts must rise from 0 to the number of values"
        if self.nonzeros and (self.columns.min() < 0 or int(self.columns.max()) >= self.width):
            return "a column is out of range"
        if (np.diff(self.rows() * self.width + self.columns) <= 0).any():
            return "the columns of a row must rise"
        return ""


def column_type(width: int) -> type[np.signedinteger]:
    return np.int16 if width <= 2**15 else np.int32
