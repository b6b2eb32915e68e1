"""Find a model's heads: the layers whose outputs no other matrix reads."""

import re
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from wolfling.model.examples import Example, call, probing, tensors_in
from wolfling.model.layers import Kind, attends
from wolfling.model.matrices import Matrix, matrices, matrices_of
from wolfling.model.operations import PRODUCTS, Operation, unfused, watching
from wolfling.model.state import keeping_state

_KINDS = Kind.DENSE, Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION
_NAME = re.compile(r"(.*_)?(heads?|classifiers?|logits|regressor)(_.*|\d+)?|score|qa_outputs")
_PRODUCTS = (*PRODUCTS, "addmv", "mv", "convolution", "linear")


def heads(model: nn.Module, example: Example | None = None) -> set[Tensor]:
    """Return the weights of a model's output layers.

    A run on the example shows them. Layers that it does not reach, and all layers if there is no
    example, are judged by their names and widths. A model's only matrix is not a head.
    """
    found = matrices(model)
    if len(found) < 2:
        return set()
    result = _guessed(model)
    if example is not None:
        reached, hidden = _trace(model, example, found)
        result = (result | reached) - hidden
    return {tensor for tensor in result if tensor in found and found[tensor].kind in _KINDS}


class _Origin(NamedTuple):
    """The matrices that a tensor comes from, with no other matrix in between.

    Attributes:
        is_weight: Whether it is computed from the model's own tensors alone.
    """

    matrices: frozenset[Tensor] = frozenset()
    is_weight: bool = False


def _trace(
    model: nn.Module, example: Example, found: dict[Tensor, Matrix]
) -> tuple[set[Tensor], set[Tensor]]:
    """Return the matrices that the model multiplies by, and those whose products another reads."""
    origins = WeakIdKeyDictionary()
    for tensor in (*model.parameters(), *model.buffers()):
        origins[_memory(tensor)] = _Origin(frozenset({tensor} & found.keys()), is_weight=True)
    reached: set[Tensor] = set()
    hidden: set[Tensor] = set()

    def follow(operation: Operation) -> None:
        inputs = [origins.get(_memory(x), _Origin()) for x in tensors_in(operation.args)]
        weights = frozenset[Tensor]().union(*(x.matrices for x in inputs if x.is_weight))
        sources = frozenset[Tensor]().union(*(x.matrices for x in inputs if not x.is_weight))
        if operation.name in _PRODUCTS and weights:
            reached.update(weights)
            hidden.update(sources)
            sources = frozenset()
        origin = _Origin(weights | sources, bool(inputs) and all(x.is_weight for x in inputs))
        for result in tensors_in(operation.result):
            origins[_memory(result)] = origin

    def run(training: bool) -> None:
        with keeping_state(model), probing(model, training), unfused(), watching(follow):
            call(model, example)

    run(training=False)
    with suppress(Exception):  # In training, the model may need more than the example.
        run(training=True)
    return reached, hidden


def _memory(tensor: Tensor) -> object:
    """What a tensor shares with its views, so that a write through one reaches the others."""
    return tensor if tensor.is_sparse else tensor.untyped_storage()


def _guessed(model: nn.Module) -> set[Tensor]:
    """Take the layers that are named or shaped like heads, and the last unless one reads it."""
    found = [matrix for layer in model.modules() for matrix in matrices_of(layer)]
    layers = [m for m in found if m.kind is not Kind.EMBEDDING and "weight" in m.name]
    guessed = _by_name(model) | _by_width(model, found)
    read_by_heads = {layer.inputs for layer in layers if layer.tensor in guessed}
    return guessed | {last.tensor for last in layers[-1:] if last.outputs not in read_by_heads}


def _by_name(model: nn.Module) -> set[Tensor]:
    """Take the last matrix of each module with a head's name. Attention's heads are not meant."""
    named: list[nn.Module] = []
    for parent in model.modules():
        if callable(getter := getattr(parent, "get_output_embeddings", None)):
            named += filter(lambda layer: isinstance(layer, nn.Module), [getter()])
        for name, child in parent.named_children():
            if _NAME.fullmatch(name) and name != "pre_classifier" and not attends(child):
                is_several = isinstance(child, nn.ModuleList | nn.ModuleDict)
                named += child.children() if is_several else [child]
    return {last for module in named for last in list(matrices(module))[-1:]}


def _by_width(model: nn.Module, found: list[Matrix]) -> set[Tensor]:
    """Take the dense layers whose width no layer reads, if it is the vocabulary's or is narrow."""
    tables = [matrix for matrix in found if matrix.kind is Kind.EMBEDDING]
    vocabulary = max((len(table.tensor) for table in tables), default=None)
    read = {matrix.inputs for matrix in found if matrix.kind is not Kind.EMBEDDING}
    made = {matrix.outputs for matrix in found}
    has_attention = attends(model)  # Its keys and values may be narrow, and no layer reads them.

    def is_head(layer: Matrix) -> bool:
        if layer.kind is not Kind.DENSE or layer.outputs in read:
            return False
        if layer.outputs == vocabulary:  # Unless it only happens to be as wide as a gate or QKV.
            return layer.outputs % layer.inputs != 0
        may_be_joined = any(layer.outputs + other in read for other in made)
        return layer.outputs < layer.inputs and not may_be_joined and not has_attention

    return {layer.tensor for layer in found if is_head(layer)}
