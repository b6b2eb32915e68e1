"""Give a model's layers smaller tensors, and bring the attributes that state their sizes along."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.model.code import lookups_in_forward
from wolfling.model.layers import Kind, kind_of
from wolfling.model.matrices import Matrix, matrices
from wolfling.model.pretrained import refuse_save_pretrained
from wolfling.model.tensors import set_data

Shapes = Mapping[Tensor, torch.Size]

_ORIGINAL = "unshrunk_shapes"
"""The attribute in which a narrowed layer remembers its architecture, for `save_pruned`."""

_SIZES = {
    "in_features": [("weight", 1)],
    "out_features": [("weight", 0)],
    "num_features": [("weight", 0), ("running_mean", 0)],
    "num_parameters": [("weight", 0)],
    "embedding_dim": [("weight", 1)],
    "nx": [("weight", 0)],  # This and `nf` are those of Hugging Face's Conv1D.
    "nf": [("weight", 1)],
    "input_size": [("weight_ih_l0", 1), ("weight_ih", 1)],
    "hidden_size": [("weight_ih_l0", 0), ("weight_ih", 0)],
    "proj_size": [("weight_hr_l0", 0)],
}
"""A layer's attributes that follow an axis of one of its own tensors."""

# The usual names in an attention layer.
_HEADS = ("heads", "n_head", "n_heads", "nhead", "num_attention_heads", "num_heads")
_KEY_HEADS = ("kv_heads", "n_kv_head", "n_kv_heads", "num_key_value_heads", "num_kv_heads")
_FEATURES_OF_HEADS = ("all_head_size", "attn_dim", "inner_dim", "split_size")
_HEADS_PER_KEY = ("n_rep", "num_key_value_groups", "num_queries_per_kv")
_OUTPUT_PROJECTIONS = ("c_proj", "o_proj", "out_proj", "to_out", "wo")
_ANY_PROJECTIONS = ("dense", "proj")  # These are the output's unless they come first.


class LayerConfig:
    """One layer's view of a Hugging Face model's shared `config`, with its own numbers of heads."""

    def __init__(self, shared: Any, sizes: Mapping[str, int]) -> None:
        self.shared = shared
        vars(self).update(sizes)

    def __getattr__(self, name: str) -> Any:
        if name == "shared" or name.startswith("__"):  # As `copy` and `pickle` ask.
            raise AttributeError(name)
        return getattr(self.shared, name)


def resize(model: nn.Module, shapes: Shapes) -> None:
    """Give these tensors of the model new shapes, in place. Their values are left unset.

    Each stays the same object, in the same memory format, so ties hold.
    """
    changed = set()
    for layer in model.modules():
        own = _own_tensors(layer)
        if resized := {name: tuple(t.shape) for name, t in own.items() if t in shapes}:
            setattr(layer, _ORIGINAL, resized | getattr(layer, _ORIGINAL, {}))
            _update_sizes(layer, shapes)
            changed.add(layer)
        _update_heads(layer, shapes)
    for tensor, shape in shapes.items():
        options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
        set_data(tensor, torch.empty_permuted(shape, tensor.dim_order(), **options))
    refuse_save_pretrained(
        model,
        changed,
        "It is narrower than its config says. Save it with wf.save_pruned, and load that file "
        "with wf.load_pruned into a model built from the config.",
    )


def original_shapes(model: nn.Module) -> dict[Tensor, tuple[int, ...]]:
    """Return the shapes that the tensors which were resized had at first."""
    return {
        tensor: shapes[name]
        for layer in model.modules()
        if (shapes := vars(layer).get(_ORIGINAL))
        for name, tensor in _own_tensors(layer).items()
        if name in shapes
    }


def _update_sizes(layer: nn.Module, shapes: Shapes) -> None:
    """Scale each attribute that follows an axis of one of the layer's own tensors."""
    sources, kind = dict(_SIZES), kind_of(layer)
    if kind is Kind.NORM:
        sources |= {name: [("weight", 0)] for name in ("num_channels", "num_groups")}
    elif kind in (Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION):
        if getattr(layer, "groups", 1) > 1:
            sources |= {name: [("weight", 0)] for name in ("in_channels", "out_channels", "groups")}
        else:
            outputs = int(kind is Kind.TRANSPOSED_CONVOLUTION)
            sources["out_channels"] = [("weight", outputs)]
            sources["in_channels"] = [("weight", 1 - outputs)]
    own = _own_tensors(layer)
    for name, size in _integers(layer, tuple(sources)).items():
        for key, axis in sources[name]:
            if key in own and axis < own[key].ndim:
                setattr(layer, name, int(size * _ratio(own[key], axis, shapes)))


def _update_heads(layer: Any, shapes: Shapes) -> None:
    """Scale an attention layer's numbers of heads as the features of its queries are scaled.

    A key head goes with all its query heads. Only the last one can lose some of them.
    """
    names = *_HEADS, *_KEY_HEADS, *_FEATURES_OF_HEADS
    sizes, per_key = _integers(layer, names), _integers(layer, _HEADS_PER_KEY)
    is_attention = (sizes or per_key) and kind_of(layer) is not Kind.ATTENTION
    if not is_attention or not (source := _axis_of_heads(layer)):
        return
    weight, axis = source
    if (ratio := _ratio(weight, axis, shapes)) == 1:
        return

    def scaled(old: Mapping[str, int]) -> dict[str, int]:
        return {name: max(1, int(size * ratio)) for name, size in old.items()}

    vars(layer).update(scaled(sizes))
    heads = list(_integers(layer, _HEADS).values())
    heads += [shapes[weight][axis] // size for size in _integers(layer, ("head_dim",)).values()]
    vars(layer).update({name: min([count, *heads]) for name, count in per_key.items()})
    if hasattr(layer, "config"):
        used = {lookup[1] for lookup in lookups_in_forward(layer) if lookup[:-1] == ("config",)}
        counts = used & {*_HEADS, *_KEY_HEADS}
        if in_config := {name: n for name in counts if (n := getattr(layer.config, name, None))}:
            layer.config = LayerConfig(layer.config, scaled(in_config))


def _axis_of_heads(layer: nn.Module) -> tuple[Tensor, int] | None:
    """Return the inputs of an attention layer's output projection, or its first layer's outputs."""

    def first_dense(part: nn.Module) -> Matrix | None:
        return next((m for m in matrices(part).values() if m.kind is Kind.DENSE), None)

    if not (first := first_dense(layer)):
        return None
    for name, child in layer.named_children():
        last = first_dense(child) if name in (*_OUTPUT_PROJECTIONS, *_ANY_PROJECTIONS) else None
        if last and (name in _OUTPUT_PROJECTIONS or last.layer is not first.layer):
            return last.tensor, 1 - last.output_axis
    return first.tensor, first.output_axis


def _ratio(tensor: Tensor, axis: int, shapes: Shapes) -> Fraction:
    return Fraction(shapes[tensor][axis], tensor.shape[axis]) if tensor in shapes else Fraction(1)


def _integers(layer: nn.Module, names: tuple[str, ...]) -> dict[str, int]:
    return {name: size for name in names if type(size := vars(layer).get(name)) is int}


def _own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    return dict((*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)))
