"""The groups that `by=` stands for in `prune`."""

from typing import Literal

import torch
from torch import Tensor, nn

from wolfling.compress.coverage import check_dense, check_direct
from wolfling.compress.structured.dead import weights_of
from wolfling.compress.structured.probes import Probe
from wolfling.compress.structured.shrinking import channels
from wolfling.model.channels import Channels
from wolfling.model.copies import working_copy
from wolfling.model.examples import Example
from wolfling.model.order import in_order
from wolfling.model.selection import MIN_SIZE, Excluded, excluded
from wolfling.model.tensors import named_tensors

By = Literal["weight", "block", "filter"] | Channels


def is_by_channel(by: By) -> bool:
    if not isinstance(by, Channels) and by not in ("weight", "block", "filter"):
        raise ValueError(
            f"by must be one of 'weight', 'block', 'filter' or wf.channels(...), not {by!r}."
        )
    return by not in ("weight", "block")


def covered_channels(
    model: nn.Module,
    by: By,
    example: Example | None = None,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
) -> tuple[Channels, dict[str, Tensor]]:
    """Return the groups to prune, and the matrices and kernels that make and read them."""
    check_dense(model)
    tensors, spared = named_tensors(model), excluded(exclude, model=model)
    if not isinstance(by, Channels):
        by = channels(model, _input_of_perceptron(model) if example is None else example)
    by.check(tensors)
    found = by.covered({name for name, tensor in tensors.items() if tensor in spared}, min_size)
    if not found:
        raise ValueError(
            "Nothing to compress: no group of hidden channels is free of excluded layers and has "
            f"over {min_size:,} weights (min_size).\n{by}"
        )
    weights = weights_of(model, found.groups)
    check_direct(model, weights)
    return found, weights


def _input_of_perceptron(model: nn.Module) -> Tensor:
    """Return an input for a `Sequential` that starts with a dense layer, which states its width."""
    first = next(in_order(model), None)
    if isinstance(first, nn.Linear):
        example = torch.zeros(2, first.in_features, dtype=first.weight.dtype)
        if Probe(example).is_accepted_by(working_copy(model)):
            return example
    raise ValueError(
        "by='filter' must run the model to find its channels. Pass data=, some batches of "
        "training data, or by=wf.channels(model, example)."
    )
