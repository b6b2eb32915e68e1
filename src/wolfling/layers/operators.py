"""The kernels as torch operators, for `torch.compile`, `torch.export`, tracing and autograd."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from wolfling import _compat
from wolfling.layers.matrix import Matrix
from wolfling.layers.product import Product
from wolfling.layers.window import Window

_products = WeakIdKeyDictionary()


def product_of(matrix: Matrix, channels: int, window: Window) -> Product:
    """Return the one `Product` for these tensors, which lasts until they change or are freed."""
    key = (channels, window, _compat.stamp(*matrix[:2]), _compat.stamp(*matrix[2:]))
    known, product = _products.get(matrix.values, (None, None))
    if known != key:
        product = Product(Matrix._make(part.detach() for part in matrix), channels, window)
        _products[matrix.values] = key, product
    return product


def refuse_training(*_: Any) -> NoReturn:
    raise RuntimeError(
        "The copy that to_sparse returns is for inference: keep it in eval() mode, and do not "
        "differentiate through it. Train the original model, then convert it again."
    )


@torch.library.custom_op("wolfling::sparse_linear", mutates_args=())
def sparse_linear(
    x: Tensor, values: Tensor, columns: Tensor, row_starts: Tensor, bias: Tensor, features: int
) -> Tensor:
    """`torch.nn.functional.linear` with a weight in compressed sparse rows."""
    return product_of(Matrix(values, columns, row_starts, bias), features, Window()).linear(x)


@torch.library.custom_op("wolfling::sparse_conv2d", mutates_args=())
def sparse_conv2d(
    x: Tensor,
    values: Tensor,
    columns: Tensor,
    row_starts: Tensor,
    bias: Tensor,
    channels: int,
    window: list[int],
    channels_last: bool,
) -> Tensor:
    """A convolution of a batch of images. `window` lists the pairs of a `Window`."""
    matrix = Matrix(values, columns, row_starts, bias)
    return product_of(matrix, channels, Window.from_list(window)).convolve(x, channels_last)


@sparse_linear.register_fake
def _(x: Tensor, values: Tensor, columns: Tensor, starts: Tensor, bias: Tensor, _: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], bias.shape[0])


@sparse_conv2d.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    *_, bias, _, window, channels_last = arguments
    return Window.from_list(window).empty_output(x, bias.shape[0], channels_last, x.device)


sparse_linear.register_autograd(refuse_training)
sparse_conv2d.register_autograd(refuse_training)
