"""The layers of a sparse copy."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.jit import is_tracing
from torch.overrides import has_torch_function_unary

from wolfling import _compat
from wolfling.layers import operators
from wolfling.layers.lazy import LazyWeight
from wolfling.layers.matrix import Matrix
from wolfling.layers.product import Product
from wolfling.layers.window import Window


class SparseLayer(nn.Module):
    """Holds a weight as compressed sparse rows: `values`, `columns`, `row_starts` and `bias`."""

    columns: Tensor
    row_starts: Tensor

    def __init__(self, matrix: Matrix, outputs: int, channels: int, window: Window) -> None:
        super().__init__()
        self.outputs, self.channels, self.window = outputs, channels, window
        self.hold(matrix)
        self.eval()

    def hold(self, matrix: Matrix) -> None:
        """Replace the nonzeros, if they are valid for a layer of this size."""
        matrix.check(self.outputs, self.channels * self.window.taps)
        self.values = nn.Parameter(matrix.values, requires_grad=False)
        self.bias = nn.Parameter(matrix.bias, requires_grad=False)
        self.register_buffer("columns", matrix.columns)
        self.register_buffer("row_starts", matrix.row_starts)
        self._product: Product | None = None
        self._stamp: tuple[int, ...] = ()

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.values, self.columns, self.row_starts, self.bias)

    @property
    def weight(self) -> Tensor:
        """The dense weight, read-only. It costs nothing until its entries are read."""
        if is_compiling():
            return self._dense_weight()
        return LazyWeight.of(self.values, self._weight_shape(), self._dense_weight)

    def _weight_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _dense_weight(self) -> Tensor:
        raise NotImplementedError

    def _shortcut(self, x: Tensor) -> Product | None:
        """Return the product to call directly, unless torch needs to see the operator.

        The dispatcher would take longer than a small layer's arithmetic.
        """
        if self.training:
            operators.refuse_training()
        if is_compiling() or type(x) is not Tensor or has_torch_function_unary(x):
            return None
        if x.requires_grad or x.is_neg() or is_tracing():
            return None
        parameters = _compat.own_parameters(self)
        stamp = _compat.stamp(parameters["values"], parameters["bias"])
        if stamp != self._stamp or self._product is None:
            self.matrix.check(self.outputs, self.channels * self.window.taps)
            self._product = operators.product_of(self.matrix, self.channels, self.window)
            self._stamp = stamp
        return self._product

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        if matrix := Matrix.from_state(state, prefix):  # The number of nonzeros may differ.
            self.hold(matrix)
        elif any(prefix + name in state for name in ("columns", "row_starts")):
            raise ValueError(f"The state of {prefix[:-1]!r} lacks one of {Matrix._fields}.")
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        zeros = 1 - len(self.values) / torch.Size(self._weight_shape()).numel()
        return f"{self.channels}, {self.outputs}, nonzeros={len(self.values)}, sparsity={zeros:.1%}"


class SparseLinear(SparseLayer):
    """Stands for `nn.Linear`, or for Hugging Face's `Conv1D`, whose weight is transposed."""

    def __init__(self, dense: Any, matrix: Matrix | None = None) -> None:
        transposed = not isinstance(dense, nn.Linear)
        weight = dense.weight.T if transposed else dense.weight
        outputs, inputs = weight.shape
        super().__init__(matrix or Matrix.from_dense(weight, dense.bias), outputs, inputs, Window())
        self.transposed = transposed

    def forward(self, input: Tensor) -> Tensor:
        if product := self._shortcut(input):
            return product.linear(input)
        return operators.sparse_linear(input, *self.matrix, self.channels)

    def _weight_shape(self) -> tuple[int, ...]:
        return (self.outputs, self.channels)[:: -1 if self.transposed else 1]

    def _dense_weight(self) -> Tensor:
        weight = self.matrix.to_dense(self.channels)
        return weight.T if self.transposed else weight


class SparseConv(SparseLayer):
    """Stands for `nn.Conv1d` or `nn.Conv2d`. Its output has the memory format that theirs has."""

    def __init__(self, dense: nn.Conv1d | nn.Conv2d, matrix: Matrix | None = None) -> None:
        window = Window.of(dense)
        edges = () if dense.padding_mode == "zeros" else window.padding[: 2 * len(dense.stride)]
        if edges:
            window = window._replace(before=(0, 0), after=(0, 0))
        matrix = matrix or Matrix.from_dense(dense.weight, dense.bias, dense.groups)
        super().__init__(matrix, dense.out_channels, dense.in_channels, window)
        self.kernel_size, self.groups = dense.kernel_size, dense.groups
        self.edges, self.padding_mode = edges, dense.padding_mode
        self.channels_last = _is_channels_last(dense.weight)

    def forward(self, input: Tensor) -> Tensor:
        dims = len(self.kernel_size)
        if input.dim() == dims + 1:
            return self.forward(input[None])[0]
        if input.dim() != dims + 2:
            raise ValueError(
                f"A {dims}-D convolution takes {dims + 1} or {dims + 2} dimensions, not an input "
                f"of shape {tuple(input.shape)}."
            )
        x = nn.functional.pad(input, self.edges, self.padding_mode) if self.edges else input
        if dims == 1:
            return self._convolve(x.unsqueeze(2), False).squeeze(2)
        return self._convolve(x, self.channels_last or _is_channels_last(x))

    def _convolve(self, x: Tensor, channels_last: bool) -> Tensor:
        if product := self._shortcut(x):
            return product.convolve(x, channels_last)
        window = self.window.as_list()
        return operators.sparse_conv2d(x, *self.matrix, self.channels, window, channels_last)

    def _weight_shape(self) -> tuple[int, ...]:
        return self.outputs, self.channels // self.groups, *self.kernel_size

    def _dense_weight(self) -> Tensor:
        width = self.channels // self.groups * self.window.taps
        within_group = self.matrix._replace(columns=self.columns.long() % width)
        return within_group.to_dense(width).view(self._weight_shape())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel_size={self.kernel_size}"


class FoldedNorm(nn.Module):
    """The place of a BatchNorm layer that is now part of the layer before it."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("folded", torch.tensor(True))  # So that a saved state records it.
        self.eval()

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            operators.refuse_training()
        return input


class ChannelsLastMaxPool(nn.MaxPool2d):
    """Pools in the layout that torch vectorises. Otherwise pooling can outlast the convolutions."""

    def __init__(self, pool: nn.MaxPool2d) -> None:
        sizes = pool.kernel_size, pool.stride, pool.padding, pool.dilation
        super().__init__(*sizes, ceil_mode=pool.ceil_mode)
        self.eval()

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 4 or _is_channels_last(input):
            return super().forward(input)
        return super().forward(input.contiguous(memory_format=torch.channels_last)).contiguous()


def _is_channels_last(x: Tensor) -> bool:
    """Whether channels are innermost in memory. Where sizes of 1 hide it, the strides decide."""
    return x.dim() == 4 and x.stride(1) == 1 and x.stride(3) > 1
