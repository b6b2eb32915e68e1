"""The backward pass of the sparse products. A linear layer's is a convolution's, with one tap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wolfling._compat import layers as compat
from wolfling.kernels.sparse.product import as_images
from wolfling.kernels.sparse.window import Window
from wolfling.layers import operators
from wolfling.layers.dense_product import DenseProduct
from wolfling.layers.matrix import SparseMatrix


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any = None) -> None:
    """Take the arguments of either operator. Frozen values need no input to be kept."""
    x, values, columns, row_starts, _, _, *ctx.convolution = inputs
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, values)
    ctx.may_round = (0,)  # For compress_activations: the gradient is linear in the input.
    # Saved tensors may come back as copies, and a `Product` is found by its indices' identity.
    ctx.indices, ctx.shape = (columns, row_starts), x.shape


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, values = ctx.saved_tensors
    matrix = SparseMatrix(values, *ctx.indices)
    needs_x, _, _, _, needs_bias, *_ = ctx.needs_input_grad
    if 0 in dy.stride():  # The gradient of a sum, which would be packed one number at a time.
        dy = dy.contiguous()
    if ctx.convolution:
        dx, dvalues = _gradients(dy, matrix, x, ctx.shape, needs_x, *ctx.convolution)
    else:
        dy, x = _as_image(dy), None if x is None else _as_image(x)
        shape = 1, ctx.shape[-1], 1, dy.shape[3]
        dx, dvalues = _gradients(dy, matrix, x, shape, needs_x, Window().as_list(), True)
        dx = None if dx is None else dx.permute(0, 2, 3, 1).reshape(ctx.shape)
    dbias = dy.sum((0, 2, 3)) if needs_bias else None
    return dx, dvalues, None, None, dbias, *[None] * (len(ctx.needs_input_grad) - 5)


def _as_image(x: Tensor) -> Tensor:
    return as_images(x.reshape(-1, x.shape[-1]))


def _gradients(
    dy: Tensor,
    matrix: SparseMatrix,
    x: Tensor | None,
    shape: tuple[int, ...],
    needs_x: bool,
    window: list[int],
    channels_last: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradient of the images, if it is needed, and of the values, if `x` was kept."""
    dx = dvalues = None
    if torch.is_grad_enabled() or compat.is_transforming():  # They will be differentiated in turn.
        product = DenseProduct(matrix, shape[1], Window.from_list(window))
        if needs_x:
            dx = product.input_gradient(dy, matrix.values, (shape[2], shape[3]), channels_last)
        return dx, None if x is None else product.values_gradient(x, dy)
    if x is not None:
        dvalues = operators.values_gradient(dy, *matrix, x, window)
    if needs_x:
        dx = operators.input_gradient(dy, *matrix, shape, window, channels_last)
    return dx, dvalues


class Direct(torch.autograd.Function):
    """`Direct.apply(*arguments, run)` is an operator's call, with `run()` for its forward pass.

    That spares the dispatcher, which takes longer than a small layer's arithmetic.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        run: Callable[[], Tensor] = inputs[-1]
        _save(ctx, inputs[:-1])
        return run()

    backward = staticmethod(_backward)


for _operator in (operators.sparse_linear, operators.sparse_conv2d):
    torch.library.register_autograd(_operator, _backward, setup_context=_save)
