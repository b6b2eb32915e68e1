"""The running statistics of a compressed model, shifted by the change that compression made.

A few batches estimate a layer's mean and variance far worse than training did. But they estimate
well how compression changes the two, since both models see the same batches. With `μ` and `σ` the
running statistics, `m` and `s` the mean and deviation on the data, and a prime for "compressed":

    σ' = σ·s'/s,    μ' = m' − (m − μ)·σ'/σ

So each norm's outputs keep their mean and variance, and no change leaves the statistics exact.
"""

from collections import defaultdict, deque
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.model import batch_norm
from wolfling.model.copies import working_copy
from wolfling.model.examples import call, examples_in, probing
from wolfling.model.observing import Arguments, watching_calls
from wolfling.model.order import in_order
from wolfling.model.state import keeping_state


def settle_statistics(
    original: nn.Module,
    compressed: nn.Module,
    changed: Container[Tensor],
    data: Iterable[Any] | None,
) -> None:
    """Shift the statistics of `compressed` on the data, or check that they still hold.

    Args:
        changed: The original's weights that are not what they were.
    """
    if not batch_norm.norms(original):
        return
    if data is not None:
        _shift(working_copy(original), compressed, data)
    elif stale := _first_stale(original, changed):
        raise ValueError(
            f"Compression may change what {stale} receives, and stale running statistics spoil "
            "a model. Pass data=, some batches of training data, to correct them."
        )


def _first_stale(model: nn.Module, changed: Container[Tensor]) -> str | None:
    """Name a layer with statistics that may run after a changed weight."""
    names = {layer: name or "the model" for name, layer in batch_norm.norms(model).items()}
    is_changed = False
    for step in in_order(model):
        is_changed = is_changed or any(weight in changed for weight in step.parameters())
        for layer in step.modules():
            if is_changed and layer in names:
                return names[layer]
    return None


def _shift(original: nn.Module, compressed: nn.Module, data: Iterable[Any]) -> None:
    """Run both models on each batch. A norm is corrected before it runs, for those after it."""
    old_norms, new_norms = batch_norm.norms(original), batch_norm.norms(compressed)
    old_names = {layer: name for name, layer in old_norms.items()}
    new_names = {layer: name for name, layer in new_norms.items()}
    calls: dict[str, deque[Tensor]] = defaultdict(deque)  # The original's, in this batch.
    totals: dict[str, Any] = defaultdict(float)

    def record(layer: nn.Module, arguments: Arguments) -> None:
        name = old_names[layer]
        calls[name].append(_sums(batch_norm.checked_input(name, layer, arguments)))

    def correct(layer: nn.Module, arguments: Arguments) -> None:
        name = new_names[layer]
        if calls[name]:
            sums = _sums(batch_norm.checked_input(name, layer, arguments))
            totals[name] += torch.stack([calls[name].popleft(), sums])
            batch_norm.set_statistics(layer, *_shifted(old_norms[name], *totals[name]))

    example = None
    with (
        keeping_state(compressed),
        watching_calls(old_names, record),
        watching_calls(new_names, correct),
    ):
        for example in examples_in(data):  # A loader shuffles with the caller's generator.
            calls.clear()
            for model in (original, compressed):
                with probing(model):
                    call(model, example)
    batch_norm.check_reached(compressed, new_names, {new_norms[name] for name in totals}, example)
    for name, (old, new) in totals.items():
        batch_norm.check_measured(name, bool(new[0, 0] > 1), totals[name])
        batch_norm.set_statistics(new_norms[name], *_shifted(old_norms[name], old, new))


def _sums(x: Tensor) -> Tensor:
    """Return for each channel the number of values, their sum, and the sum of their squares."""
    if not x.numel():
        return torch.zeros(3, x.shape[1], dtype=torch.float64)
    moments = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    variance, mean = (moment.cpu().double() for moment in moments)
    count = x.numel() // x.shape[1]
    return count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])


def _shifted(norm: Any, old_sums: Tensor, new_sums: Tensor) -> tuple[Tensor, Tensor]:
    """Return the running variance and mean of a norm whose inputs had those sums and have these."""
    mean, variance = (x.flatten().cpu().double() for x in (norm.running_mean, norm.running_var))
    eps = getattr(norm, "eps", 1e-5)

    def moments(sums: Tensor) -> tuple[Tensor, Tensor]:
        # The running variance counts as one more value, which steadies the ratio if there are few.
        count, total, squares = sums
        average = total / count.clamp(min=1)
        return average, (squares - average * total + variance) / (count + 1) + eps

    (old_mean, old_variance), (new_mean, new_variance) = moments(old_sums), moments(new_sums)
    shifted = (variance + (variance + eps) * (new_variance / old_variance - 1)).clamp(min=0)
    scale = ((shifted + eps) / (variance + eps)).sqrt()
    return shifted, mean + (new_mean - old_mean) + (old_mean - mean) * (1 - scale)
