"""LSTMs, GRUs and plain RNNs of any length.

torch would unroll them for the example's length. So while a model is traced, each direction of
each layer becomes one operation, `wolfling::recurrence`, which is compiled to a loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from wolfling import ops
from wolfling.export.arrays import Array, View
from wolfling.export.graph import Graph
from wolfling.export.lowering.formulas import sigmoid, tanh
from wolfling.export.lowering.products import matrix_product
from wolfling.export.lowering.reductions import affine
from wolfling.export.lowering.rules import Call, lowers

_KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}


@torch.library.custom_op("wolfling::recurrence", mutates_args=())
def _recurrence(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    kind: str,
) -> tuple[Tensor, Tensor]:
    """Return every hidden state and the last cell, given the inputs' share of each step's gates."""
    raise NotImplementedError("wolfling::recurrence is only ever compiled")


@_recurrence.register_fake
def _(inputs: Tensor, hidden: Tensor, cell: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(*inputs.shape[:2], hidden.shape[-1]), cell.new_empty(cell.shape)


class KeepingRecurrences(TorchFunctionMode):
    """While this is active, torch's recurrent layers call `wolfling::recurrence`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_packed = function in _KINDS and not isinstance(args[3], bool)
        if function not in _KINDS or is_packed:
            return function(*args, **(kwargs or {}))
        return _layers(_KINDS[function], *args)


def _layers(
    kind: str,
    x: Tensor,
    state: Any,
    parameters: Sequence[Tensor],
    has_bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Compute what `torch.lstm` and its relatives do in evaluation mode."""
    hidden, cell = state if kind == "lstm" else (state, state)
    x, directions = x.transpose(0, 1) if batch_first else x, 1 + bidirectional
    count = len(parameters) // (layers * directions)
    last_hidden, last_cell = [], []
    for layer in range(layers):
        outputs = []
        for is_backwards in range(directions):
            index = layer * directions + is_backwards
            from_input, from_hidden, *rest = parameters[index * count : (index + 1) * count]
            input_bias, hidden_bias = rest[:2] if has_bias else (None, None)
            projection = rest[-1] if len(rest) % 2 else None
            gates = linear(x.flip(0) if is_backwards else x, from_input, input_bias)
            weights = from_hidden, hidden_bias, projection
            states, final = _recurrence(gates, hidden[index], cell[index], *weights, kind)
            outputs.append(states.flip(0) if is_backwards else states)
            last_hidden.append(states[-1])
            last_cell.append(final)
        x = torch.cat(outputs, -1)
    finals = (last_hidden, last_cell) if kind == "lstm" else (last_hidden,)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, finals)


@lowers("recurrence")
def recurrence(
    call: Call,
    inputs: Array,
    hidden: Array,
    first_cell: Array,
    weight: Array,
    bias: Array | None,
    projection: Array | None,
    kind: str,
) -> list[Array]:
    graph, (length, *shape) = call.graph, call.shape
    inputs, cell = graph.stored(inputs), graph.allocate(first_cell.shape)
    weight = graph.stored(weight)
    bias, projection = (x and graph.stored(x) for x in (bias, projection))
    states = graph.allocate((length + 1, *shape))
    graph.store(states.select(0, 0), hidden.expand(tuple(shape)))
    graph.store(cell, first_cell)
    with graph.repeat(length) as time:
        before = states.select(0, time)
        recurrent = affine(graph, matrix_product(graph, before, weight.move(0, 1)), None, bias)
        after = _CELLS[kind](graph, inputs.select(0, time), recurrent, before, cell)
        if projection:
            after = matrix_product(graph, after, projection.move(0, 1))
        graph.store(states.select(0, time + 1), after.expand(before.shape))
    return [states.narrow(0, 1, length), cell]


def _gates(x: Array, count: int) -> list[Array]:
    width = x.shape[-1] // count
    return [x.narrow(-1, gate * width, width) for gate in range(count)]


def _lstm(graph: Graph, inputs: Array, recurrent: Array, hidden: View, cell: View) -> Array:
    admit, keep, candidate, emit = _gates(graph.formula(lambda x, h: x + h, inputs, recurrent), 4)

    def updated(admit: Any, keep: Any, candidate: Any, cell: Any) -> Any:
        return sigmoid(keep) * cell + sigmoid(admit) * tanh(candidate)

    graph.store(cell, graph.formula(updated, admit, keep, candidate, cell))
    return graph.formula(lambda emit, cell: sigmoid(emit) * tanh(cell), emit, cell)


def _gru(graph: Graph, inputs: Array, recurrent: Array, hidden: View, cell: View) -> Array:
    def updated(hidden: Any, *gates: Any) -> Any:
        x_reset, x_keep, x_new, h_reset, h_keep, h_new = gates
        candidate = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
        return ops.lerp(candidate, hidden, sigmoid(x_keep + h_keep))

    return graph.formula(updated, hidden, *_gates(inputs, 3), *_gates(recurrent, 3))


def _plain(activation: Callable[[Any], Any]) -> Callable[..., Array]:
    return lambda graph, inputs, recurrent, *_: graph.formula(
        lambda x, h: activation(x + h), inputs, recurrent
    )


_CELLS: dict[str, Callable[..., Array]] = {
    "lstm": _lstm,
    "gru": _gru,
    "tanh": _plain(tanh),
    "relu": _plain(lambda x: ops.maximum(x, 0.0)),
}
