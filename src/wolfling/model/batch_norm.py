"""The running statistics of BatchNorm, which must be recomputed once the weights have changed."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.model.copies import working_copy
from wolfling.model.examples import Example, call, examples_in, probing
from wolfling.model.observing import watching_calls

_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def norms(model: nn.Module) -> dict[str, Any]:
    """Find BatchNorm and its kin, frozen and home-made ones too."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if all(torch.is_tensor(getattr(layer, key, 0)) for key in ("running_mean", "running_var"))
    }


def _before_each(
    layers: dict[str, Any], action: Callable[[str, Tensor], None]
) -> AbstractContextManager[None]:
    """Call `action(name, input)` before each of these layers runs."""
    names = {layer: name for name, layer in layers.items()}
    return watching_calls(names, lambda layer, arguments: action(names[layer], arguments.first))


def recompute(model: nn.Module, data: Iterable[Any]) -> None:
    """Replace the statistics by their means over the batches, weighted by the batches' sizes.

    Each batch is normalised by its own statistics, as in training. Unlike
    `torch.optim.swa_utils.update_bn`, this keeps dropout off, as it is at inference.

    Args:
        data: Batches. Each is the input, a sequence that starts with it, or keyword arguments.
    """
    layers = norms(model)
    sums: dict[str, Any] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    reached = set()

    def measure(name: str, x: Tensor) -> None:
        layer, x = layers[name], x.to(torch.promote_types(x.dtype, torch.float32))
        reached.add(name)
        size = layer.running_mean.numel()
        if x.shape[1:2] != (size,) or any(p.numel() > size for p in layer.parameters()):
            raise ValueError(
                f"{name} has running statistics that are not those of its input's channels, so "
                "they cannot be recomputed. Keep them in a BatchNorm layer of their own."
            )
        dims = [*(() if isinstance(layer, _INSTANCE_NORMS) else (0,)), *range(2, x.ndim)]
        if x.numel() > x.shape[1]:  # One value has no variance.
            moments = torch.stack(torch.var_mean(x, dims)).view(2, -1, x.shape[1]).mean(1)
            sums[name] += len(x) * moments.cpu().double()
            counts[name] += len(x)
            _set(layer, moments)

    example = None
    with _before_each(layers, measure):
        for example in examples_in(data):  # A loader shuffles with the caller's generator.
            with probing(model):
                call(model, example)
    if example is None:
        raise ValueError("data holds no batches, so BatchNorm statistics cannot be recomputed.")
    for name in reached:
        if not counts[name]:
            raise ValueError(f"{name} needs batches of more than one example in data.")
        if not sums[name].isfinite().all():
            raise ValueError(f"data gives {name} values that are NaN or infinite.")
        _set(layers[name], sums[name] / counts[name])
    trained = [name for name in layers if getattr(layers[name], "num_batches_tracked", 0)]
    if missed := [name for name in trained if name not in reached]:
        in_training = inputs_to_norms(model, example, training=True)  # As an auxiliary head is.
        for name in missed:
            if name not in in_training:
                raise ValueError(
                    f"No batch in data reaches {name}, so its statistics cannot be recomputed. "
                    "Add batches that do, or delete the layer if it is not in use."
                )


def _set(layer: Any, moments: Tensor) -> None:
    for target, values in zip((layer.running_var, layer.running_mean), moments, strict=True):
        target.detach().copy_(values.view(target.shape))


def inputs_to_norms(
    model: nn.Module, example: Example | None, training: bool = False
) -> dict[str, list[Tensor]]:
    """Return what each layer with statistics receives, as far as the model runs."""
    inputs = defaultdict(list)
    model = working_copy(model)
    with (
        suppress(Exception),
        probing(model, training),
        _before_each(norms(model), lambda name, x: inputs[name].append(x.clone())),
    ):
        if example is not None:
            call(model, example)
    return inputs
