"""Which of a model's weights are compressed, and the refusal of those that cannot be."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from wolfling.model.copies import loose_tensors
from wolfling.model.selection import MIN_SIZE, Excluded, excluded, is_covered
from wolfling.ranges import NON_NEGATIVE

_HOOKED = {
    "_v": "torch.nn.utils.remove_weight_norm",
    "_g": "torch.nn.utils.remove_weight_norm",
    "_orig": "torch.nn.utils.prune.remove or torch.nn.utils.remove_spectral_norm",
}
"""The suffixes of the parameters from which torch's hooks compute a weight, with the remedies."""


def covered(
    model: nn.Module, *, min_size: int = MIN_SIZE, exclude: Excluded = ()
) -> dict[str, nn.Parameter]:
    """Return the weights to compress by name, a tied weight once."""
    check_model(model)
    NON_NEGATIVE.check("min_size", min_size)
    spared = excluded(exclude, model=model)
    weights = {
        name: weight
        for name, weight in model.named_parameters()
        if weight not in spared and is_covered(weight, min_size)
    }
    if not weights:
        raise ValueError(
            f"Nothing to compress: no weight matrix that is not excluded has over {min_size:,} "
            "entries. Lower min_size to cover smaller ones."
        )
    check_direct(model, weights)
    return weights


def check_model(model: nn.Module) -> None:
    """Refuse what is not a module, and a module whose weights do not exist yet."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} belongs to a lazy layer. Run the model once first.")
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device. Give the model real weights first.")


def check_direct(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Refuse a parameter that is scripted, has an alias, or is only used to derive a weight."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        raise TypeError("TorchScript cannot be compressed. Compress the model, then script it.")
    for name in weights:
        path, _, key = name.rpartition(".")
        layer, remedy = model.get_submodule(path), None
        if parametrize.is_parametrized(layer) or "parametrizations" in name.split("."):
            remedy = "torch.nn.utils.parametrize.remove_parametrizations"
        for suffix, function in _HOOKED.items():
            if key.endswith(suffix) and torch.is_tensor(vars(layer).get(key[: -len(suffix)])):
                remedy = function
        if remedy:
            raise ValueError(
                f"{name} belongs to a layer that computes its weight. Exclude the layer, or "
                f"first call {remedy} on it."
            )
    spans = {name: (w.device, w.data_ptr(), w.nbytes) for name, w in weights.items()}
    for alias, tensor in loose_tensors(model):
        address = tensor.data_ptr() if tensor.layout == torch.strided else 0
        for name, (device, start, size) in spans.items():
            if start <= address < start + size and tensor.device == device:
                raise ValueError(
                    f"{alias} shares its memory with {name}, which a copy would not. Exclude "
                    f"{name}, or let the model read that parameter itself."
                )


def check_finite(weights: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        if not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite entries, so it cannot be compressed.")


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and the buffers."""
    return dict((*model.named_parameters(), *model.named_buffers()))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and the buffers that are saved, a tied one under its first name."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())
