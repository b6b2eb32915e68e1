"""Which of a model's weights are compressed, and the refusal of those that cannot be."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from wolfling.model.computed import computed_from
from wolfling.model.copies import loose_tensors
from wolfling.model.matrices import matrices
from wolfling.model.selection import MIN_SIZE, Excluded, excluded, is_covered
from wolfling.model.tensors import check_model, is_sparse_copy
from wolfling.ranges import NON_NEGATIVE


def covered(
    model: nn.Module, *, min_size: int = MIN_SIZE, exclude: Excluded = ()
) -> dict[str, nn.Parameter]:
    """Return the large matrices by name, a tied one once. Gains and biases are never among them."""
    check_dense(model)
    NON_NEGATIVE.check("min_size", min_size)
    spared, known = excluded(exclude, model=model), matrices(model)
    weights = {
        name: weight
        for name, weight in model.named_parameters()
        if weight in known and weight not in spared and is_covered(weight, min_size)
    }
    if not weights:
        raise ValueError(
            f"Nothing to compress: no weight matrix that is not excluded has over {min_size:,} "
            "entries. Lower min_size to cover smaller ones."
        )
    check_direct(model, weights)
    return weights


def check_dense(model: nn.Module) -> None:
    """Refuse what `check_model` does, and a copy from `to_sparse`, whose weights are packed."""
    check_model(model)
    if is_sparse_copy(name for name, _ in model.named_buffers()):
        raise TypeError(
            "This is a copy from to_sparse, whose layers were chosen for one machine. Pass "
            "wf.to_dense(model), and call to_sparse after loading or compressing that."
        )


def check_direct(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Refuse a parameter that is scripted, has an alias, or is only used to derive a weight."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        raise TypeError("TorchScript cannot be compressed. Compress the model, then script it.")
    computed = computed_from(model)
    for name, weight in weights.items():
        if weight in computed:
            raise ValueError(
                f"{name} belongs to a layer that computes its weight. Exclude the layer, or "
                f"first call {computed[weight].value} on it."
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
