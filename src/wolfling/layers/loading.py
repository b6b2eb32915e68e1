"""Gives a sparse copy the layers that a saved one had, before torch loads their tensors.

Which layers are sparse depends on timings, so two copies of one model may differ. The keys of a
`state_dict` say which were, and that is all that is needed to load it into any of them.
"""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.layers import attention, forms
from wolfling.layers.base import SparseLayer
from wolfling.layers.matrix import SparseMatrix
from wolfling.layers.old_copies import match_folded_norms
from wolfling.model.fused_paths import leave_fused_paths
from wolfling.model.tensors import SPARSE_FORMAT, is_sparse_copy, set_data

State = MutableMapping[str, Any]


def match_layers(model: nn.Module, state: State, prefix: str = "", *_: Any) -> None:
    """Change layers in place so that `state` fits, or raise `ValueError` and change nothing.

    The state of an ordinary model changes no layer, so it must have the copy's zeros.
    """
    is_of_copy = is_sparse_copy(key for key in state if key.startswith(prefix))
    with torch.inference_mode(False), _all_or_nothing(model):
        match_folded_norms(_paths(model, prefix), state)
        for path, layer in _paths(model, prefix).items():
            _match_attention(layer, state, path, is_of_copy)
        if is_of_copy:
            _repeat_shared(_paths(model, prefix), state)
            paths = {layer: path for path, layer in reversed(_paths(model, prefix).items())}
            for weight, layers in forms.holders_by_weight(model).items():
                _match_weight(weight, {layer: paths[layer] for layer in layers}, state)
        for path, layer in _paths(model, prefix).items():
            with _naming(path):
                if isinstance(layer, SparseLayer):
                    layer.prepare_to_load(state, path)
                _check_shapes(layer, state, path)
    leave_fused_paths(model)
    if hasattr(model, SPARSE_FORMAT):
        state.setdefault(prefix + SPARSE_FORMAT, getattr(model, SPARSE_FORMAT))
    else:  # It was pickled by version 0.2.0.
        state.pop(prefix + SPARSE_FORMAT, None)


def _paths(model: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """Return the layers by the prefixes of their keys."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{prefix}{name}." if name else prefix: layer for name, layer in layers}


def _match_attention(layer: nn.Module, state: State, path: str, is_of_copy: bool) -> None:
    is_joined = path + "in_proj_weight" in state or path + "q_proj_weight" in state
    is_split = path + "q_proj.weight" in state or path + "q_proj.row_starts" in state
    if is_split and attention.is_attention(layer):
        attention.split(layer)
    elif is_joined and isinstance(layer, attention.SplitAttention):
        if not is_of_copy:
            attention.split_state(state, path)
            return
        for projection in layer.children():
            if isinstance(projection, SparseLayer):
                forms.make_dense([projection])
        attention.join(layer)


def _repeat_shared(layers: dict[str, nn.Module], state: State) -> None:
    """safetensors saves a tensor under only one of its names."""
    keys = defaultdict(list)
    for path, layer in layers.items():
        if path + "columns" in state:
            keys[id(forms.weight_of(layer))].append(path + "values")
            keys[id(layer)].append(path + "row_starts")
    for same in keys.values():
        if saved := [state[key] for key in same if key in state]:
            state.update({key: saved[0] for key in same if key not in state})


def _match_weight(weight: Tensor, holders: dict[nn.Module, str], state: State) -> None:
    """Give the holders of one parameter their saved form. Those saved apart are untied."""
    paths = {layer: path for layer, path in holders.items() if forms.weight_of(layer) is weight}
    groups: list[tuple[Any, list[nn.Module]]] = []
    for layer, path in paths.items():
        with _naming(path):
            saved = SparseMatrix.from_state(state, path)
        is_dense = path + "weight" in state or not isinstance(layer, SparseLayer)
        form = saved or ("dense" if is_dense else "as it is")
        same = next((layers for other, layers in groups if _is_same(form, other)), None)
        if same is None:
            groups.append((form, same := []))
        same.append(layer)

    for form, layers in groups:
        if len(groups) > 1 or (isinstance(form, SparseMatrix) and len(paths) < len(holders)):
            forms.untie(layers)
        is_sparse = isinstance(layers[0], SparseLayer)
        if is_sparse and form == "dense":
            forms.make_dense(layers)
        elif isinstance(form, SparseMatrix) and not is_sparse:
            with _naming(paths[layers[0]]):
                if not forms.can_share(layers, forms.weight_of(layers[0])):
                    raise ValueError("It was saved as a sparse layer, and has no sparse form.")
                forms.make_sparse(layers, form)


def _is_same(first: SparseMatrix | str, second: SparseMatrix | str) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return first is second
    return all(map(torch.equal, first, second))


def _check_shapes(layer: nn.Module, state: State, path: str) -> None:
    """torch checks them too, but only after it has loaded the tensors that fit."""
    for name, parameter in layer.named_parameters(recurse=False):
        saved = state.get(path + name)
        if isinstance(saved, Tensor) and parameter.dim() and saved.shape != parameter.shape:
            raise ValueError(
                f"Its {name} has the shape {list(saved.shape)}, not {list(parameter.shape)}. Build "
                "the model as it was when the state was saved."
            )


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot load the layer {path[:-1]!r}. {error}") from None


@contextmanager
def _all_or_nothing(model: nn.Module) -> Iterator[None]:
    """Put every layer back as it was if the block raises. It must edit no tensor in place."""
    layers = [(layer, type(layer), vars(layer)) for layer in model.modules()]
    tables = [
        (table, table.copy())
        for _, _, attributes in layers
        for table in (attributes, *attributes.values())
        if type(table) is dict
    ]
    parameters = [(parameter, parameter.data, parameter.grad) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        for layer, cls, attributes in layers:
            layer.__class__, layer.__dict__ = cls, attributes
        for table, contents in tables:
            table.clear()
            table.update(contents)
        for parameter, data, gradient in parameters:
            if parameter.data_ptr() != data.data_ptr() or parameter.shape != data.shape:
                set_data(parameter, data)
                parameter.grad = gradient
        raise
