"""Wanda and SparseGPT, as their papers state them.

Both go through the layers in order, on the pruned model's inputs, and give each the same level.
Here they get the sample that `prune` fits on, without its padding, and BatchNorm's statistics are
corrected afterwards. A convolution is a matrix over its patches.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from wolfling.compress.coverage import covered
from wolfling.compress.reconstruction import Reconstruction, draw_sample
from wolfling.compress.reconstruction.least_squares import gram_of
from wolfling.compress.reconstruction.sample import ROWS
from wolfling.compress.statistics import settle_statistics
from wolfling.lab.task import Loader
from wolfling.model.copies import working_copy
from wolfling.model.randomness import seeded

Rival = Callable[[Tensor, Tensor, float], Tensor]
"""From weights of (outputs, inputs), inputs of (rows, inputs) and a level, to sparse weights."""

_COLUMNS = 128


def wanda(weight: Tensor, inputs: Tensor, level: float) -> Tensor:
    """Each output loses the weights of least magnitude times input norm (Sun et al. 2024)."""
    scores = weight.abs() * inputs.square().sum(0).sqrt()
    removed = scores.topk(round(level * weight.shape[1]), largest=False, sorted=False).indices
    return weight.scatter(1, removed, 0)


def sparse_gpt(weight: Tensor, inputs: Tensor, level: float) -> Tensor:
    """Prune column by column, and let the later columns make up for it (Frantar and Alistarh 2023).

    The zeros are chosen for 128 columns at a time, and the Hessian is damped by 1%.
    """
    hessian = gram_of(inputs[None])[0]
    hessian.diagonal().add_(0.01 * hessian.diagonal().mean())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    factor, columns = torch.linalg.cholesky(inverse, upper=True), weight.T.clone().contiguous()
    for start in range(0, len(columns), _COLUMNS):
        own, later = slice(start, start + _COLUMNS), slice(start + _COLUMNS, None)
        block, local = columns[own], factor[own, own]
        scores = (block / local.diagonal()[:, None]).square().flatten()
        removed = scores.topk(round(level * len(scores)), largest=False, sorted=False).indices
        is_removed = torch.zeros_like(scores).index_fill_(0, removed, 1).view_as(block)
        errors = torch.empty_like(block)
        for i in range(len(block)):
            errors[i] = block[i] * is_removed[i] / local[i, i]
            block[i:].addr_(local[i, i:], errors[i], alpha=-1)
        block *= 1 - is_removed
        columns[later] -= factor[own, later].T @ errors
    return columns.T


RIVALS: dict[str, Rival] = {"Wanda": wanda, "SparseGPT": sparse_gpt}


class Calibration:
    """A model's run on one sample, which serves every rival at every level."""

    def __init__(self, model: nn.Module, data: Loader, exclude: Sequence[nn.Module], seed: int):
        self._model, self._seed = model, seed
        self._weights = set(covered(model, exclude=exclude).values())
        with seeded(seed, model), torch.no_grad():
            self._sample = draw_sample(model, data, self._weights)
            self._traced = Reconstruction(
                model, self._sample, self._weights, (), tqdm(disable=True)
            )

    def prune(self, rival: Rival, level: float) -> nn.Module:
        pruned = working_copy(self._model)
        own = self._traced.counterparts(pruned)
        with seeded(self._seed, pruned), torch.no_grad():
            for linear, [inputs], _ in self._traced.walk.inputs(self._traced.maps, ROWS, [own]):
                for group, weight in enumerate(linear.weight.over(own[linear.weight.base])):
                    sparse = rival(weight.flatten(1), inputs[:, group], level)
                    weight.copy_(sparse.reshape(weight.shape))
        settle_statistics(self._model, pruned, self._weights, self._sample.fitting)
        return pruned
