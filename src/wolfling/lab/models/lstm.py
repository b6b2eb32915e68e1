"""The AWD-LSTM language model (Merity et al. 2018)."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding, linear


class LanguageModel(nn.Module):
    """LSTM layers between an embedding and an output layer that share their weights.

    It maps tokens of shape (time, streams) to logits of shape (time·streams, vocabulary).
    The LSTM state carries over from one call to the next, until `train()` or `eval()`.

    Args:
        layers: How many LSTM layers. The last is `width` wide and the others `hidden`.
        regularization: Scales all five dropout rates; 1 gives the published ones.
    """

    def __init__(
        self,
        layers: int,
        vocabulary: int = 10_000,
        width: int = 400,
        hidden: int = 1150,
        regularization: float = 1.0,
    ) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(vocabulary, width).uniform_(-0.1, 0.1))
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        widths = (width, *[hidden] * (layers - 1), width)
        self.layers = nn.ModuleList(nn.LSTM(*pair) for pair in pairwise(widths))
        self.regularization = regularization
        self._states: dict[int, tuple[Tensor, Tensor]] = {}

    def train(self, mode: bool = True) -> Self:
        """Set the mode, and forget the text read so far."""
        self._states = {}
        return super().train(mode)

    def forward(self, tokens: Tensor) -> Tensor:
        table = self.embedding * self._mask(0.1, len(self.embedding), 1)
        x = embedding(tokens, table)
        for index, layer in enumerate(self.layers):
            x = x * self._mask(0.25 if index else 0.4, *x.shape[1:])
            recurrent = layer.get_parameter("weight_hh_l0")
            dropped = {"weight_hh_l0": recurrent * self._mask(0.5, *recurrent.shape)}
            x, (h, c) = torch.func.functional_call(layer, dropped, (x, self._states.get(index)))
            self._states[index] = (h.detach(), c.detach())
        x = x * self._mask(0.4, *x.shape[1:])
        return linear(x.flatten(0, 1), self.embedding, self.bias)

    def _mask(self, rate: float, *shape: int) -> Tensor:
        """Draw a dropout mask, which is shared along whatever it is broadcast over."""
        return dropout(self.bias.new_ones(shape), rate * self.regularization, self.training)
