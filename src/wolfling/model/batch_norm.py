"""The running statistics of BatchNorm, which no longer hold once the weights have changed."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.model.examples import Example, call, examples_in, probing
from wolfling.model.observing import Arguments, watching_calls
from wolfling.model.state import keeping_state

_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def norms(model: nn.Module, frozen: bool = True) -> dict[str, Any]:
    """Find BatchNorm and its kin, home-made ones too.

    Args:
        frozen: Whether to include those whose statistics training leaves alone.
    """
    return {
        name: layer
        for name, layer in model.named_modules()
        if all(torch.is_tensor(getattr(layer, key, 0)) for key in ("running_mean", "running_var"))
        and (frozen or not _is_frozen(layer))
    }


def _is_frozen(layer: Any) -> bool:
    if hasattr(layer, "momentum"):
        return layer.momentum == 0 or not getattr(layer, "track_running_stats", True)
    return not list(layer.parameters())


def recompute(model: nn.Module, data: Iterable[Any]) -> None:
    """Replace the statistics by their means over the batches, weighted by the batches' sizes.

    Each batch is normalised by its own statistics, as in training, and frozen layers keep theirs.
    Unlike `torch.optim.swa_utils.update_bn`, this keeps dropout off, as it is at inference.

    Args:
        data: Batches. Each is the input, a sequence that starts with it, or keyword arguments.
    """
    names = {layer: name for name, layer in norms(model, frozen=False).items()}
    sums: dict[nn.Module, Any] = defaultdict(float)
    sizes: dict[nn.Module, int] = defaultdict(int)

    def measure(layer: nn.Module, arguments: Arguments) -> None:
        x = checked_input(names[layer], layer, arguments)
        dims = [*(() if isinstance(layer, _INSTANCE_NORMS) else (0,)), *range(2, x.ndim)]
        has_variance = x.numel() > x.shape[1]
        sizes[layer] += len(x) if has_variance else 0
        if has_variance:
            moments = torch.stack(torch.var_mean(x, dims)).view(2, -1, x.shape[1]).mean(1)
            sums[layer] += len(x) * moments.cpu().double()
            set_statistics(layer, *moments)

    example = None
    with keeping_state(model), watching_calls(names, measure):
        for example in examples_in(data):  # A loader shuffles with the caller's generator.
            with probing(model):
                call(model, example)
    check_reached(model, names, sizes, example)
    for layer, size in sizes.items():
        check_measured(names[layer], size > 0, sums[layer])
    for layer, size in sizes.items():
        set_statistics(layer, *sums[layer] / size)


def set_statistics(layer: Any, variance: Tensor, mean: Tensor) -> None:
    layer.running_var.detach().copy_(variance.view(layer.running_var.shape))
    layer.running_mean.detach().copy_(mean.view(layer.running_mean.shape))


def checked_input(name: str, layer: Any, arguments: Arguments) -> Tensor:
    """Return what a norm receives, in at least single precision, if that is what it normalises."""
    x, size = arguments.first, layer.running_mean.numel()
    if x.shape[1:2] != (size,) or any(p.numel() > size for p in layer.parameters()):
        raise ValueError(
            f"{name} has running statistics that are not those of its input's channels, so "
            "they cannot be recomputed. Keep them in a BatchNorm layer of their own."
        )
    return x.to(torch.promote_types(x.dtype, torch.float32))


def check_measured(name: str, has_variance: bool, sums: Tensor) -> None:
    """Refuse the sums over a norm's inputs if no statistics can be had from them."""
    if not has_variance:
        raise ValueError(f"{name} needs batches of more than one example in data.")
    if not sums.isfinite().all():
        raise ValueError(f"data gives {name} values that are NaN or infinite.")


def check_reached(
    model: nn.Module,
    names: Mapping[nn.Module, str],
    reached: Container[nn.Module],
    example: Example | None,
) -> None:
    """Refuse data that misses a trained norm, unless only training runs it, as an auxiliary head.

    Args:
        example: One batch of the data, or None if it has none.
    """
    if example is None:
        raise ValueError("data holds no batches, so BatchNorm statistics cannot be recomputed.")
    trained = (layer for layer in names if getattr(layer, "num_batches_tracked", 0))
    if missed := [layer for layer in trained if layer not in reached]:
        in_training: set[nn.Module] = set()
        with (
            suppress(Exception),  # Training may need more than the example.
            keeping_state(model),
            probing(model, training=True),
            watching_calls(missed, lambda layer, _: in_training.add(layer)),
        ):
            call(model, example)
        for layer in missed:
            if layer not in in_training:
                raise ValueError(
                    f"No batch in data reaches {names[layer]}, so its statistics cannot be "
                    "recomputed. Add batches that do, or delete the layer if it is not in use."
                )
