"""The steps that apply a weight as a linear map, all in one form.

A *row* is one application: an example, a token, or a position in an image. Weights are seen as
(groups, outputs, inputs, *taps), inputs as (rows, groups, inputs, *taps) and results as
(rows, groups, outputs). Dense layers, attention's projections and recurrent layers all arrive as
matrix products.
"""

from abc import ABC, abstractmethod
from collections.abc import Container

import torch
from torch import Tensor

from wolfling.compress.reconstruction.tape import Slot, Step, View

_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


class Product(ABC):
    """One use of a weight.

    Attributes:
        operand: What the weight is applied to.
        bias: What the step itself adds to the result, if anything.
        output_axis: The result's axis that runs over the outputs.
        rows: The number of rows.
    """

    weight: View
    operand: Slot | View
    bias: Slot | View | None
    output_axis: int
    rows: int

    @abstractmethod
    def inputs(self, operand: Tensor, rows: Tensor) -> Tensor:
        """Return some rows of the operand."""

    @abstractmethod
    def results(self, result: Tensor) -> Tensor:
        """Return all rows of the result, or of its gradient."""


def product_in(step: Step, weights: Container[Tensor]) -> Product | None:
    """Return the step's product with one of these weights, if that is what it computes."""

    def is_weight(argument: object) -> bool:
        return isinstance(argument, View) and argument.base in weights

    if step.layout is None or 0 in step.layout[0]:
        return None
    if step.name == "convolution" and is_weight(step.args[1]):
        return _Convolution(step, step.layout[0])
    if step.name in _FIRST_FACTOR and all(factor == 1 for factor in step.kwargs.values()):
        left, right = step.args[_FIRST_FACTOR[step.name] :][:2]
        if is_weight(left) != is_weight(right):
            return _MatrixProduct(step, step.layout[0], is_weight(left))
    return None


class _MatrixProduct(Product):
    """A stack of matrices has a group for each, unless it only repeats one matrix."""

    def __init__(self, step: Step, shape: torch.Size, weight_is_left: bool) -> None:
        *bias, left, right = step.args
        view, self.operand = (left, right) if weight_is_left else (right, left)
        self._weight_is_left = weight_is_left
        matrix = view.over(view.base) if weight_is_left else view.over(view.base).mT
        if matrix.ndim == 2 or matrix.stride(0) == 0:
            matrix = matrix[None] if matrix.ndim == 2 else matrix[:1]
        self.weight = _view(view.base, matrix)
        self.bias = bias[0] if bias else None
        self.output_axis = len(shape) - (2 if weight_is_left else 1)
        self.rows = shape.numel() // matrix.shape[:2].numel()

    def inputs(self, operand: Tensor, rows: Tensor) -> Tensor:
        return self.results(operand)[rows]

    def results(self, result: Tensor) -> Tensor:
        result = result.mT if self._weight_is_left else result
        if self.weight.shape[0] > 1:
            return result.transpose(0, 1)
        return result.reshape(-1, 1, result.shape[-1])


class _Convolution(Product):
    """A transposed convolution is a plain one over a spread-out input, with its taps reversed."""

    output_axis = 1

    def __init__(self, step: Step, shape: torch.Size) -> None:
        self.operand, view, self.bias, *window, self._is_transposed, _, groups = step.args
        self._shape, taps = shape, view.shape[2:]
        self._window = [list(x) * (len(taps) // len(x)) for x in (taps, *window)]
        kernel = view.over(view.base).unflatten(0, (groups, -1))
        self.weight = _view(view.base, kernel.transpose(1, 2) if self._is_transposed else kernel)
        self.rows = shape.numel() // shape[1]

    def inputs(self, operand: Tensor, rows: Tensor) -> Tensor:
        x, windows = operand, []
        for axis, (taps, stride, before, dilation) in enumerate(zip(*self._window, strict=True), 2):
            span, after = dilation * (taps - 1) + 1, before
            if self._is_transposed:
                x, stride, before = _spread(x, axis, stride), 1, span - 1 - before
                after = self._shape[axis] + span - 1 - before - x.shape[axis]
            if before or after:
                x = torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [before, after])
            windows.append((axis, span, stride, dilation))
        for axis, span, stride, dilation in windows:
            x = x.unfold(axis, span, stride)[..., ::dilation]
        positions = torch.unravel_index(rows, (self._shape[0], *self._shape[2:]))
        patches = x.movedim(1, operand.ndim - 1)[positions]
        if self._is_transposed:
            patches = patches.flip(list(range(2, patches.ndim)))
        return patches.unflatten(1, (self.weight.shape[0], -1))

    def results(self, result: Tensor) -> Tensor:
        return result.movedim(1, -1).reshape(self.rows, *self.weight.shape[:2])


def _view(base: Tensor, part: Tensor) -> View:
    """Describe a part in one way only: a dimension of size 1 could have any stride."""
    view = View.of(base, part)
    strides = (stride * (size > 1) for size, stride in zip(part.shape, view.strides, strict=True))
    return view._replace(strides=tuple(strides))


def _spread(x: Tensor, axis: int, stride: int) -> Tensor:
    """Put `stride` − 1 zeros between the entries along an axis."""
    shape = list(x.shape)
    shape[axis] = (shape[axis] - 1) * stride + 1
    spread = x.new_zeros(shape)
    spread[(slice(None),) * axis + (slice(None, None, stride),)] = x
    return spread
