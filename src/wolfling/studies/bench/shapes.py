"""The parameter shapes that optimizers are timed on."""

from collections.abc import Callable

import torch
from torch import nn

from wolfling.lab import models


def _transformer() -> nn.Module:
    """The layers of distilgpt2."""
    blocks = (nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(6))
    return nn.ModuleList([nn.Embedding(50257, 768), nn.Embedding(1024, 768), *blocks])


MODELS: dict[str, Callable[[], nn.Module]] = {
    "lenet5": models.lenet5,
    "densenet121": models.densenet121,
    "resnet34": models.resnet34,
    "transformer": _transformer,
    "tiny-tensors": lambda: nn.ModuleList(nn.Linear(7, 5) for _ in range(2000)),
    "resnet34x10": lambda: nn.ModuleList(models.resnet34() for _ in range(10)),
}


def shapes_of(model: str) -> list[torch.Size]:
    with torch.device("meta"):
        return [param.shape for param in MODELS[model]().parameters()]
