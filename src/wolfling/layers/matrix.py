"""A layer's nonzeros as compressed sparse rows: the form that is saved, on any machine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wolfling.kernels.sparse.pattern import Pattern, column_type


class SparseMatrix(NamedTuple):
    """The nonzeros, row after row, and the indices of their `Pattern`."""

    values: Tensor
    columns: Tensor
    row_starts: Tensor

    @classmethod
    def from_dense(cls, rows: Tensor, groups: int = 1) -> "SparseMatrix":
        """Take the nonzeros of a matrix. Its groups of rows become squares on a diagonal."""
        height, width = rows.shape
        row, column = rows.detach().nonzero(as_tuple=True)
        values = rows.detach()[row, column]
        column = column + row // (height // groups) * width
        pattern = Pattern.from_entries(row.numpy(), column.numpy(), height, width * groups)
        return cls(values, torch.from_numpy(pattern.columns), torch.from_numpy(pattern.row_starts))

    @classmethod
    def from_state(cls, state: Mapping[str, Any], prefix: str) -> "SparseMatrix | None":
        """Return a layer's tensors in a `state_dict`, if it is sparse there."""
        if prefix + "columns" not in state and prefix + "row_starts" not in state:
            return None
        parts: list[Any] = [state.get(prefix + name) for name in cls._fields]
        if not all(isinstance(part, Tensor) for part in parts):
            raise ValueError(f"Its state lacks one of {', '.join(cls._fields)}.")
        return cls._make(part.detach() for part in parts)

    def indices(self, width: int) -> Tensor:
        """Return each nonzero's index in the dense matrix, whose rows have `width` entries."""
        rows = torch.repeat_interleave(self.row_starts.diff(), output_size=self.columns.shape[0])
        return rows.long() * width + self.columns.long() % width

    def to_dense(self, width: int) -> Tensor:
        """Undo `from_dense`. Gradients flow back to the values."""
        height = self.row_starts.shape[0] - 1
        dense = self.values.new_zeros(height * width).scatter(0, self.indices(width), self.values)
        return dense.view(height, width)

    def checked_pattern(self, width: int) -> Pattern:
        """Return a copy of the indices, or raise `ValueError` if they are not valid."""
        for name, dtypes in _INDEX_TYPES.items():
            part = getattr(self, name)
            if part.dtype not in dtypes or part.dim() != 1:
                raise ValueError(
                    f"A sparse layer's {name} must be a vector of {dtypes[0]}, not {part.dtype} of "
                    f"shape {tuple(part.shape)}."
                )
        if self.values.shape != self.columns.shape:
            raise ValueError("A sparse layer's values and columns differ in length.")
        columns, row_starts = (part.numpy(force=True) for part in self[1:])
        Pattern(columns, row_starts, width).check()
        return Pattern(columns.astype(column_type(width)), row_starts.copy(), width)


_INDEX_TYPES = {"columns": (torch.int32, torch.int16), "row_starts": (torch.int32,)}
