"""What the sparse layers share: their tensors, their saved state, and the ways to multiply."""

import math
from collections.abc import MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic as _is_overridden

from wolfling import jit
from wolfling._compat import layers as compat
from wolfling.kernels.sparse.pattern import column_type
from wolfling.kernels.sparse.product import Product
from wolfling.kernels.sparse.window import Window
from wolfling.layers import operators
from wolfling.layers.gradients import Direct
from wolfling.layers.matrix import SparseMatrix
from wolfling.model.lazy import HasLazyWeight, LazyWeight
from wolfling.model.tensors import set_data

_PLAIN = (Tensor, nn.Parameter)


class SparseLayer(nn.Module, HasLazyWeight):
    """A layer of torch's whose `weight` has given way to compressed sparse rows.

    It is never built: `forms.make_sparse` changes the class of the dense layer, which keeps its
    bias, its hooks and its other attributes.

    Attributes:
        values: The nonzeros, which can be trained.
        dense_shape: `weight_shape` as a buffer, so that a saved state cannot fit another layer.
        is_transposed: Whether the dense weight has a column, not a row, for each output.
        groups: A convolution's groups.
    """

    values: nn.Parameter
    columns: Tensor
    row_starts: Tensor
    dense_shape: Tensor
    dense_class: type[nn.Module]
    weight_shape: torch.Size
    is_transposed = False
    groups = 1

    @property
    def matrix(self) -> SparseMatrix:
        return SparseMatrix(self.values, self.columns, self.row_starts)

    @property
    def weight(self) -> Tensor:
        """The dense weight, read-only. It costs nothing until its entries are read."""
        return LazyWeight.of(self.values, self.weight_shape, self.dense_weight)

    def dense_weight(self) -> Tensor:
        rows = self.matrix.to_dense(self._size[1])
        return rows.T if self.is_transposed else rows.view(self.weight_shape)

    @property
    def _size(self) -> tuple[int, int]:
        """The rows of the dense weight, and the entries in each."""
        first, rest = self.weight_shape[0], math.prod(self.weight_shape[1:])
        return (rest, first) if self.is_transposed else (first, rest)

    def hold(self, matrix: SparseMatrix) -> None:
        """Take a copy of other nonzeros, if they are valid for this layer."""
        height, width = self._size
        pattern = matrix.checked_pattern(width * self.groups)
        if pattern.height != height or not pattern.has_groups(self.groups):
            raise ValueError("Its number of rows or its groups differ from the layer's.")
        if self.values.shape != matrix.values.shape:
            set_data(self.values, matrix.values.to(self.values, copy=True))
        for name in ("columns", "row_starts"):  # gloo could not broadcast a buffer of int16.
            indices = getattr(matrix, name).to(self.values.device, torch.int32, copy=True)
            self.register_buffer(name, indices)

    def prepare_to_load(self, state: MutableMapping[str, Any], prefix: str) -> None:
        """Take on a state's pattern, and give the state this layer's keys. Values load later."""
        if prefix + "weight" in state:
            own = self.matrix._replace(values=self._values_in(state.pop(prefix + "weight")))
            state.update({prefix + name: part for name, part in own._asdict().items()})
        if matrix := SparseMatrix.from_state(state, prefix):
            # Version 0.2.0 saved no shape, and zeros for a layer that has no bias.
            self._check_shape(state.setdefault(prefix + "dense_shape", self.dense_shape).tolist())
            bias = state.get(prefix + "bias")
            if bias is not None and getattr(self, "bias", None) is None and not bias.any():
                del state[prefix + "bias"]
            self.hold(matrix)

    def _values_in(self, weight: Tensor) -> Tensor:
        self._check_shape(list(weight.shape))
        rows = weight.T if self.is_transposed else weight
        values = rows.reshape(-1)[self.matrix.indices(self._size[1])]
        if values.count_nonzero() != weight.count_nonzero():
            raise ValueError(
                "The state is a dense model's, with weights where this sparse copy has none. Load "
                "it into the ordinary model, then call to_sparse."
            )
        return values

    def _check_shape(self, shape: list[int]) -> None:
        if shape != list(self.weight_shape):
            raise ValueError(
                f"The state is of a weight of shape {shape}, not {list(self.weight_shape)}. Build "
                "the model as it was when the state was saved."
            )

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        self.prepare_to_load(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars and column_type(self._size[1] * self.groups) is np.int16:
            state[prefix + "columns"] = self.columns.to(torch.int16)

    def extra_repr(self) -> str:
        zeros = 1 - len(self.values) / self.weight_shape.numel()
        shape = " × ".join(map(str, self.weight_shape))
        return f"{shape}, nonzeros={len(self.values)}, sparsity={zeros:.1%}"


class _Prepared(NamedTuple):
    """A layer's `Product`, which is good while its `stamp` stays the same.

    Attributes:
        product: None if the kernels cannot read the layer's tensors.
        held: The memory of those tensors, so that no other can take their addresses.
    """

    stamp: tuple[Any, ...]
    product: Product | None
    held: list[Tensor]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # It holds addresses, so a copy of the layer makes its own.


class SparseProduct(SparseLayer):
    """A layer that multiplies by its matrix, in whichever of three ways the call allows.

    - An ordinary call goes straight to the kernels.
    - When torch traces or watches operations, it sees one of the operators.
    - Whatever else torch's layer takes is given a dense weight, which lasts for that call.
    """

    _prepared: _Prepared | None = None

    def _window(self) -> Window:
        return Window()

    def _settings(self) -> tuple[Any, ...]:
        """Return the attributes from which `_window` is worked out."""
        return ()

    def _multiply(self, x: Tensor, *options: Any) -> Tensor:
        """Multiply `x`. The options are passed on to the methods below."""
        values, columns, row_starts, bias = tensors = compat.sparse_tensors(self)
        is_plain = not is_compiling() and type(x) in _PLAIN and not _is_overridden(x, values, bias)
        if is_plain and compat.is_plain_call(x) and not torch.is_autocast_enabled("cpu"):
            addresses = values.data_ptr(), bias is not None and bias.data_ptr()
            stamp = (addresses, compat.stamp(columns, row_starts), self._settings())
            prepared = self._prepared
            if prepared is None or prepared.stamp != stamp:
                prepared = self._prepared = self._prepare(stamp, tensors)
            if (product := prepared.product) and x.dtype is torch.float32 and x.data_ptr():
                if torch.is_grad_enabled() and _needs_gradients(x, values, bias):
                    run = partial(self._with_kernels, product, x, values, bias, *options)
                    return Direct.apply(x, *tensors, *self._operator_arguments(*options), run)
                return self._with_kernels(product, x, values, bias, *options)
        if self._needs_dense_weight(x, values):
            return self._with_dense_weight(x)
        if torch.is_autocast_enabled("cpu") and x.is_floating_point():
            with torch.autocast("cpu", enabled=False):
                y = self._multiply(x.float(), *options)
            return y.to(torch.get_autocast_dtype("cpu"))
        if isinstance(x, Tensor):
            operators.check_input(x)
        return self._operator(x, *tensors, *self._operator_arguments(*options))

    def _prepare(self, stamp: tuple[Any, ...], tensors: tuple[Any, ...]) -> _Prepared:
        values, columns, row_starts, bias = tensors
        product, window = None, self._window()
        are_readable = _is_readable(values) and (bias is None or _is_readable(bias))
        if are_readable and jit.available() and window.is_supported:
            matrix = SparseMatrix(values, columns, row_starts)
            product = operators.product_of(matrix, self._channels, window)
            product.check(values, bias)
        return _Prepared(stamp, product, [part.detach() for part in tensors if part is not None])

    def _needs_dense_weight(self, x: Tensor, values: Tensor) -> bool:
        if values.dtype != torch.float32 or not values.is_cpu or compat.is_transforming():
            return True
        if not isinstance(x, Tensor):  # torch.fx gives a proxy.
            return False
        if x.is_nested or x.layout != torch.strided:
            return True
        if is_compiling() or compat.is_watched():  # The graph may run elsewhere, on other sizes.
            return False
        return not (x.numel() and jit.available() and self._window().is_supported)

    @property
    def _channels(self) -> int:
        return self._size[1] * self.groups // math.prod(self.weight_shape[2:])

    def _with_kernels(self, product: Product, x: Tensor, *arguments: Any) -> Tensor:
        raise NotImplementedError

    def _operator(self, x: Tensor, *arguments: Any) -> Tensor:
        raise NotImplementedError

    def _operator_arguments(self, *options: Any) -> tuple[Any, ...]:
        """Return the operator's arguments after the bias."""
        raise NotImplementedError

    def _with_dense_weight(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def _is_readable(x: Tensor) -> bool:
    """An empty tensor has no address, and nor has one whose memory was freed."""
    is_plain = x.dtype is torch.float32 and compat.is_in_memory(x)
    return is_plain and x.is_contiguous() and x.data_ptr() != 0


def _needs_gradients(x: Tensor, values: Tensor, bias: Tensor | None) -> bool:
    return values.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
