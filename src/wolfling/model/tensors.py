"""A model's tensors, and the check that it has them."""

from torch import Tensor, nn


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
