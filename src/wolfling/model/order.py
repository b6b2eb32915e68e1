"""The order in which layers run, as far as it can be told without running them."""

from collections.abc import Iterator

from torch import nn

from wolfling.model.layers import stock_class


def in_order(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the steps of nested `Sequential`s. A module with code of its own is one step."""
    if isinstance(model, nn.Sequential) and stock_class(model):
        for layer in model:
            yield from in_order(layer)
    else:
        yield model
