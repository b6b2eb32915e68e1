"""A model's tensors, and the check that it has them."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

SPARSE_FORMAT = "sparse_format"
"""A buffer of `to_sparse`'s copy. It marks even one whose layers all stayed dense."""


def check_model(model: nn.Module) -> None:
    """Refuse what is not a module, and a module whose weights do not exist yet."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} belongs to a lazy layer. Run the model once first.")
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device. Give the model real weights first.")


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and the buffers."""
    return dict((*model.named_parameters(), *model.named_buffers()))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and the buffers that are saved, a tied one under its first name."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())


def is_sparse_copy(names: Iterable[str]) -> bool:
    """Tell from the names of its tensors whether a model or a state is of `to_sparse`'s copy."""
    return any(name.rpartition(".")[2] in (SPARSE_FORMAT, "row_starts", "folded") for name in names)


def set_data(tensor: Tensor, data: Tensor) -> None:
    """Give a tensor contents of another shape. Optimizers and tied layers still hold it."""
    tensor.grad = None
    # Only a change of type makes autograd forget the old shape while an old graph is alive.
    other = torch.float16 if tensor.dtype == torch.float32 else torch.float32
    tensor.data = tensor.new_empty(0, dtype=other)
    tensor.data = data
