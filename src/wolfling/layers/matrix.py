"""A layer's nonzeros as compressed sparse rows: the form that is saved, on any machine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Matrix(NamedTuple):
    """One row for each output. A convolution's columns count its channels, and in each its taps.

    Attributes:
        values: The nonzeros, row after row.
        columns: The column of each nonzero, which rises along each row.
        row_starts: Where each row starts in `values`, and then the number of nonzeros.
        bias: One number for each row.
    """

    values: Tensor
    columns: Tensor
    row_starts: Tensor
    bias: Tensor

    @classmethod
    def from_dense(cls, weight: Tensor, bias: Tensor | None, groups: int = 1) -> "Matrix":
        """Take the nonzeros of a weight. Its groups become the blocks of a diagonal."""
        flat = weight.detach().flatten(1)
        height, width = flat.shape
        rows, columns = flat.nonzero(as_tuple=True)
        values = flat[rows, columns]
        if groups > 1:
            columns = columns + rows // (height // groups) * width
        return cls(
            values,
            columns.to(torch.int16 if width * groups <= 2**15 else torch.int32),
            torch.searchsorted(rows.contiguous(), torch.arange(height + 1), out_int32=True),
            flat.new_zeros(height) if bias is None else bias.detach().clone(),
        )

    @classmethod
    def from_state(cls, state: Mapping[str, Any], prefix: str) -> "Matrix | None":
        """Copy a layer's tensors out of a `state_dict`, if they are all there."""
        parts = [state.get(prefix + name) for name in cls._fields]
        if not all(isinstance(part, Tensor) for part in parts):
            return None
        return cls._make(part.detach().clone() for part in parts)  # type: ignore[union-attr]

    def to_dense(self, width: int) -> Tensor:
        dense = self.values.new_zeros(len(self.bias), width)
        dense[self.rows(), self.columns.long()] = self.values
        return dense

    def rows(self) -> Tensor:
        """Return the row of each nonzero."""
        return torch.repeat_interleave(self.row_starts.diff().long(), output_size=len(self.values))

    def check(self, height: int, width: int) -> None:
        """Raise `ValueError` unless this is a valid matrix of that size. Kernels rely on it."""
        for name, part in zip(self._fields, self, strict=True):
            wanted = _DTYPES[name]
            if part.dtype not in wanted or part.dim() != 1 or not part.is_cpu:
                raise ValueError(
                    f"A sparse layer's {name} must be a vector of {wanted[0]} on the CPU, not "
                    f"{part.dtype} of shape {tuple(part.shape)} on {part.device}. Convert the "
                    "dense model for other types and devices."
                )
        if fault := self._fault(height, width):
            raise ValueError(f"The nonzeros do not fit a {height} × {width} layer: {fault}.")

    def _fault(self, height: int, width: int) -> str:
        starts, columns = self.row_starts.long(), self.columns.long()
        if len(self.bias) != height or len(starts) != height + 1:
            return "the number of rows differs"
        if len(self.values) != len(columns):
            return "values and columns differ in length"
        if starts[0] != 0 or starts[-1] != len(columns) or starts.diff().lt(0).any():
            return "row_starts must rise from 0 to the number of values"
        if columns.lt(0).any() or columns.ge(width).any():
            return "a column is out of range"
        if (self.rows() * width + columns).diff().le(0).any():
            return "the columns of a row must rise"
        return ""


_DTYPES = {
    "values": (torch.float32,),
    "columns": (torch.int32, torch.int16),
    "row_starts": (torch.int32,),
    "bias": (torch.float32,),
}
