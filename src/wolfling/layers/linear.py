"""The sparse forms of a linear layer, and of an embedding, with which one may be tied."""

from typing import Any

import torch
from torch import Tensor, nn

from wolfling.kernels.sparse.product import Product
from wolfling.layers import operators
from wolfling.layers.base import SparseLayer, SparseProduct
from wolfling.layers.matrix import SparseMatrix


class SparseLinear(SparseProduct):
    """Stands for `nn.Linear`, or for Hugging Face's `Conv1D`, whose weight is transposed."""

    bias: nn.Parameter | None

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input)

    _with_kernels = staticmethod(Product.linear)  # type: ignore[assignment]

    def _operator(self, x: Tensor, *arguments: Any) -> Tensor:
        return operators.sparse_linear(x, *arguments)

    def _operator_arguments(self, *options: Any) -> tuple[Any, ...]:
        return (self.weight_shape[0 if self.is_transposed else 1],)

    def _with_dense_weight(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.matrix.to_dense(self._channels), self.bias)


class SparseEmbedding(SparseLayer):
    """Stands for `nn.Embedding`. It saves memory, not time."""

    padding_idx: int | None

    def hold(self, matrix: SparseMatrix) -> None:
        super().hold(matrix)
        self.longest_row = int(self.row_starts.diff().max())

    def forward(self, input: Tensor) -> Tensor:
        # Each token reads as many nonzeros as the longest row has, so no shape depends on the data.
        tokens = input.reshape(-1)
        starts = self.row_starts[:-1].index_select(0, tokens)[:, None]
        ends = self.row_starts[1:].index_select(0, tokens)[:, None]
        indices = starts + torch.arange(self.longest_row, device=tokens.device)
        is_own = indices < ends
        indices = (indices * is_own).flatten()

        values = self.values.index_select(0, indices).view_as(is_own).where(is_own, 0)
        if self.padding_idx is not None and values.requires_grad:
            values = values.where(tokens[:, None] != self.padding_idx, values.detach())
        columns = self.columns.index_select(0, indices).view_as(is_own).long()
        width = self.weight_shape[1]
        rows = values.new_zeros(tokens.shape[0], width).scatter_add(1, columns, values)
        return rows.view(*input.shape, width)
