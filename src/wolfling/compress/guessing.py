"""Make up an input for a model from its layers, for the calls that need no example."""

import contextlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.model.copies import working_copy
from wolfling.model.examples import probing

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_SIDES = {1: (), 2: (32, 28, 64, 96, 224, *range(1, 129)), 3: range(1, 33)}
_LONGEST = 1024


def guess_example(model: nn.Module) -> Tensor | None:
    """Return a random tensor on which the model runs, or None if none is found."""
    trial = _Trial(working_copy(model))
    layers = list(model.modules())
    convolutions = [layer for layer in layers if isinstance(layer, _CONVOLUTIONS)]
    with probing(trial.model):
        candidates = _vectors(layers)
        if convolutions:
            first = min(convolutions, key=lambda layer: layer.in_channels)
            candidates = chain(candidates, _images(first, trial))
        return next(filter(trial.runs, candidates), None)


class _Trial:
    """Runs a model, and counts the layers that finished, which tells how near an input came."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.finished = model, 0
        for layer in model.modules():
            with contextlib.suppress(RuntimeError):  # A scripted layer takes no hooks.
                layer.register_forward_hook(self._count)

    def _count(self, *_: object) -> None:
        self.finished += 1

    def runs(self, example: Tensor) -> bool:
        self.finished = 0
        try:
            self.model(example)
        except Exception:  # The model may refuse a wrong input in any way.
            return False
        return True


def _vectors(layers: list[nn.Module]) -> Iterator[Tensor]:
    """Yield tokens, and batches and sequences of each width that a layer takes."""
    tables = [layer for layer in layers if isinstance(layer, nn.Embedding)]
    if tables:
        count = tables[0].num_embeddings
        yield torch.randint(count, (2, 8), device=tables[0].weight.device)
    widths = {
        getattr(layer, name): weight
        for layer in layers
        for name in ("in_features", "input_size", "embed_dim")
        for weight in layer.parameters(recurse=False)
        if hasattr(layer, name)
    }
    for width, weight in widths.items():
        yield from (torch.randn(2, *length, width).to(weight) for length in ((), (8,)))
    for width in widths if tables else ():  # The embeddings of several tokens may be flattened.
        if length := width // tables[0].embedding_dim:
            yield torch.randint(count, (2, length), device=tables[0].weight.device)


def _images(first: Any, trial: _Trial) -> Iterator[Tensor]:
    """Yield squares, and then strips as high as the smallest square that came furthest."""
    weight = next(first.parameters())
    dims = len(first.kernel_size)

    def image(*sides: int) -> Tensor:
        return torch.randn(2, first.in_channels, *sides).to(weight)

    progress = {}
    for side in _SIDES.get(dims, ()):
        yield image(*[side] * dims)
        progress[side] = trial.finished
    height = max(sorted(progress), key=progress.__getitem__, default=0)
    if dims == 1 or any(progress.values()):
        for length in (64, *range(1, _LONGEST + 1)):
            yield image(*[height] * (dims - 1), length)
