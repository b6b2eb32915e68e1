"""The layers and models that `to_sparse` is timed on. Their weights are random."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.lab import models
from wolfling.lab.training import seed_generators

Case = Callable[[], tuple[nn.Module, Tensor]]
"""Builds a dense layer or model, and its input."""


def _linear(inputs: int, outputs: int, rows: int) -> tuple[str, Case]:
    name = f"{inputs} → {outputs}, {rows} row{'s' * (rows > 1)}"
    return name, lambda: (nn.Linear(inputs, outputs), torch.randn(rows, inputs))


def _conv(
    inputs: int, outputs: int, side: int, size: int = 3, stride: int = 1, batch: int = 1
) -> tuple[str, Case]:
    name = f"{size}×{size}/{stride}, {inputs} → {outputs}, {batch} × {side}×{side}"
    layer = partial(nn.Conv2d, inputs, outputs, size, stride, size // 2)
    return name, lambda: (layer(), torch.randn(batch, inputs, side, side))


def _transformer_layers(rows: int) -> dict[str, Case]:
    """Attention's projection and both feed-forward layers, in MiniLM and in BERT."""
    shapes = [(w * a, w * b) for w in (384, 768) for a, b in ((1, 1), (1, 4), (4, 1))]
    return dict(_linear(*shape, rows) for shape in shapes)


LAYERS = {
    "Layers of MiniLM and BERT": _transformer_layers(128),
    "Layers of ResNet-34": dict(
        [
            *(_conv(64 << stage, 64 << stage, 56 >> stage) for stage in range(4)),
            *(_conv(64 << stage, 128 << stage, 56 >> stage, stride=2) for stage in range(3)),
            _conv(128, 256, 28, size=1, stride=2),
        ]
    ),
    "Layers on one row": _transformer_layers(1),
    "Layers of odd sizes": dict(
        [
            *(_linear(*shape) for shape in [(1001, 333, 77), (517, 2050, 5), (130, 67, 1999)]),
            _conv(45, 91, 19, batch=3),
            _conv(150, 150, 9, size=5),
            _conv(96, 576, 13, size=1, batch=2),
            _conv(24, 40, 75, stride=2),
            _conv(200, 300, 3, batch=17),
        ]
    ),
}


class _Encoder(nn.Module):
    """Hugging Face's BERT, from tokens to their states."""

    def __init__(self, width: int, depth: int) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(hidden_size=width, num_hidden_layers=depth, intermediate_size=4 * width)
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.bert(tokens).last_hidden_state


def _minilm(batch: int, tokens: int) -> tuple[nn.Module, Tensor]:
    return _Encoder(384, 6), torch.randint(30_000, (batch, tokens))


def _resnet34(batch: int, side: int) -> tuple[nn.Module, Tensor]:
    """The lab's ResNet-34, with ImageNet's stem and head for large images."""
    model = models.resnet34()
    if side > 64:
        model[0] = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64))
        model[1] = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        model[-1] = nn.Linear(512, 1000)
    return model, torch.randn(batch, 3, side, side)


MODELS: dict[str, Case] = {
    "MiniLM on 128 tokens": partial(_minilm, 1, 128),
    "MiniLM on 3 × 37 tokens": partial(_minilm, 3, 37),
    "ResNet-34 on 224×224": partial(_resnet34, 1, 224),
    "ResNet-34 on 32×32": partial(_resnet34, 1, 32),
}

TRAINED: dict[str, Case] = {
    "Training MiniLM on 16 × 128 tokens": partial(_minilm, 16, 128),
    "Training ResNet-34 on 8 × 224×224": partial(_resnet34, 8, 224),
    "Training ResNet-34 on 32 × 32×32": partial(_resnet34, 32, 32),
}


def build(case: Case) -> tuple[Any, Tensor]:
    seed_generators(0)
    model, x = case()
    return model.eval(), x


@torch.no_grad()
def pruned(model: nn.Module, level: int, kinds: Any = (nn.Linear, nn.Conv2d)) -> Any:
    """Return a copy in which layers of these kinds have `level` percent of zeros, at random."""
    result = copy.deepcopy(model)
    for layer in result.modules():
        if isinstance(layer, kinds):
            layer.weight.mul_(100 * torch.rand_like(layer.weight) >= level)
    return result
