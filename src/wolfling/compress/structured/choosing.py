"""The groups that `by=` stands for in `prune` and `sparse_groups`."""

from typing import Literal

from torch import Tensor, nn

from wolfling.compress.coverage import check_direct, check_model, named_tensors
from wolfling.compress.guessing import guess_example
from wolfling.compress.structured.shrinking import channels
from wolfling.model.channels import Channels
from wolfling.model.examples import Example
from wolfling.model.selection import MIN_SIZE, Excluded, excluded

By = Literal["weight", "filter"] | Channels


def is_by_weight(by: By) -> bool:
    if not isinstance(by, Channels) and by not in ("weight", "filter"):
        raise ValueError(f"by must be one of 'weight', 'filter' or wf.channels(...), not {by!r}.")
    return by == "weight"


def covered_channels(
    model: nn.Module,
    by: By,
    example: Example | None = None,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
) -> tuple[Channels, dict[str, Tensor]]:
    """Return the groups to prune, and the matrices and kernels that make and read them."""
    check_model(model)
    tensors, spared = named_tensors(model), excluded(exclude, model=model)
    if not isinstance(by, Channels):
        if example is None and (example := guess_example(model)) is None:
            raise ValueError(
                "by='filter' must run the model to find its channels, and its input cannot be "
                "told from its layers. Pass by=wf.channels(model, example)."
            )
        by = channels(model, example)
    by.check(tensors)
    found = by.covered({name for name, tensor in tensors.items() if tensor in spared}, min_size)
    if not found:
        raise ValueError(
            "Nothing to compress: no group of hidden channels is free of excluded layers and has "
            f"over {min_size:,} weights (min_size).\n{by}"
        )
    names = (span.tensor for group in found for span, _ in group.matrices(tensors))
    weights = {name: tensors[name] for name in names}
    check_direct(model, weights)
    return found, weights
