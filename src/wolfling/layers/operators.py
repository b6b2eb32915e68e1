"""The kernels as torch operators, for `torch.compile`, `torch.export` and tracing.

They are defined by schema, as `torch.library.custom_op` imports torch's compiler on its first call.
Where the kernels cannot run, each computes the same with dense operations.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from wolfling import jit
from wolfling._compat import layers as compat
from wolfling.kernels.sparse.product import Product, empty_images
from wolfling.kernels.sparse.window import Window
from wolfling.layers.dense_product import DenseProduct
from wolfling.layers.matrix import SparseMatrix

_MATRIX = "Tensor values, Tensor columns, Tensor row_starts"

_products = WeakIdKeyDictionary()


def product_of(matrix: SparseMatrix, channels: int, window: Window) -> Product:
    """Return the one `Product` for these indices, which lasts until they change or are freed."""
    stamp = (channels, window, compat.stamp(matrix.columns, matrix.row_starts))
    known, _, product = _products.get(matrix.columns, (None, None, None))
    if stamp != known:
        # DistributedDataParallel writes the same indices again at every step.
        if not (product and known[:2] == stamp[:2] and _has_indices(product, matrix)):
            product = Product(matrix.checked_pattern(channels * window.taps), window)
        # Holding row_starts keeps another tensor from taking its address.
        _products[matrix.columns] = stamp, matrix.row_starts, product
    return product


def _has_indices(product: Product, matrix: SparseMatrix) -> bool:
    return all(map(np.array_equal, product.pattern[:2], (part.numpy() for part in matrix[1:])))


def check_input(x: Tensor) -> None:
    if x.dtype != torch.float32 or not x.is_cpu:
        raise TypeError(
            f"This sparse layer takes float32 on the CPU, not {x.dtype} on {x.device}. Convert the "
            "input."
        )


def _product(
    matrix: SparseMatrix, bias: Tensor | None, channels: int, window: Window, *inputs: Tensor
) -> Product | DenseProduct:
    vectors = [matrix.values] if bias is None else [matrix.values, bias]
    for tensor in (*inputs, *vectors):
        check_input(tensor)
    are_readable = all(tensor.data_ptr() for tensor in (*inputs, *vectors))  # Empty ones have none.
    are_readable &= all(vector.is_contiguous() for vector in vectors)
    if not (are_readable and jit.available() and window.is_supported):
        return DenseProduct(matrix, channels, window)
    product = product_of(matrix, channels, window)
    product.check(matrix.values, bias)
    return product


def _linear(
    x: Tensor,
    values: Tensor,
    columns: Tensor,
    row_starts: Tensor,
    bias: Tensor | None,
    features: int,
) -> Tensor:
    """`torch.nn.functional.linear` with a weight in compressed sparse rows."""
    matrix = SparseMatrix(values, columns, row_starts)
    return _product(matrix, bias, features, Window(), x).linear(x, values, bias)


def _fake_linear(x: Tensor, values: Tensor, columns: Tensor, row_starts: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], row_starts.shape[0] - 1)


def _conv2d(
    x: Tensor,
    values: Tensor,
    columns: Tensor,
    row_starts: Tensor,
    bias: Tensor | None,
    channels: int,
    window: list[int],
    channels_last: bool,
) -> Tensor:
    """A convolution of a batch of images. `window` lists the pairs of a `Window`."""
    matrix = SparseMatrix(values, columns, row_starts)
    product = _product(matrix, bias, channels, Window.from_list(window), x)
    return product.convolve(x, values, bias, channels_last)


def _fake_conv2d(x: Tensor, *arguments: Any) -> Tensor:
    _, _, row_starts, _, _, window, channels_last = arguments
    size = Window.from_list(window).output_size(x.shape[2:])
    return empty_images((x.shape[0], row_starts.shape[0] - 1, *size), channels_last, x.device)


def _input_gradient(
    dy: Tensor,
    values: Tensor,
    columns: Tensor,
    row_starts: Tensor,
    shape: Sequence[int],
    window: list[int],
    channels_last: bool,
) -> Tensor:
    """The gradient of a convolution's input, which has that `shape`."""
    matrix = SparseMatrix(values, columns, row_starts)
    product = _product(matrix, None, shape[1], Window.from_list(window), dy)
    return product.input_gradient(dy, values, (shape[2], shape[3]), channels_last)


def _fake_input_gradient(dy: Tensor, *arguments: Any) -> Tensor:
    *_, shape, _, channels_last = arguments
    return empty_images(shape, channels_last, dy.device)


def _values_gradient(
    dy: Tensor, values: Tensor, columns: Tensor, row_starts: Tensor, x: Tensor, window: list[int]
) -> Tensor:
    """The gradient of a convolution's values."""
    matrix = SparseMatrix(values, columns, row_starts)
    product = _product(matrix, None, x.shape[1], Window.from_list(window), x, dy)
    return product.values_gradient(x, dy)


def _fake_values_gradient(dy: Tensor, values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


def _define(name: str, arguments: str, real: Any, fake: Any) -> Any:
    torch.library.define(f"wolfling::{name}", f"({arguments}) -> Tensor")
    torch.library.impl(f"wolfling::{name}", "default", real)
    torch.library.register_fake(f"wolfling::{name}", fake)
    return getattr(torch.ops.wolfling, name).default


sparse_linear = _define(
    "sparse_linear", f"Tensor x, {_MATRIX}, Tensor? bias, SymInt features", _linear, _fake_linear
)
sparse_conv2d = _define(
    "sparse_conv2d",
    f"Tensor x, {_MATRIX}, Tensor? bias, SymInt channels, SymInt[] window, bool channels_last",
    _conv2d,
    _fake_conv2d,
)
input_gradient = _define(
    "sparse_input_gradient",
    f"Tensor dy, {_MATRIX}, SymInt[] shape, SymInt[] window, bool channels_last",
    _input_gradient,
    _fake_input_gradient,
)
values_gradient = _define(
    "sparse_values_gradient",
    f"Tensor dy, {_MATRIX}, Tensor x, SymInt[] window",
    _values_gradient,
    _fake_values_gradient,
)
