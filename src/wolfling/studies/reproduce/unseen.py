"""Two architectures that played no part in choosing any optimizer's defaults."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from wolfling.lab import data, schedules
from wolfling.lab.task import Task
from wolfling.lab.tasks.characters import character_task
from wolfling.lab.tasks.images import fashion_mnist

STEPS = 800


class VisionTransformer(nn.Module):
    """torch's own encoder layers on 16 patches of a grey image, and a head on their mean."""

    def __init__(self, width: int = 64, layers: int = 3) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        layer = partial(nn.TransformerEncoderLayer, batch_first=True, norm_first=True, dropout=0)
        self.blocks = nn.Sequential(*(layer(width, 4, 4 * width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).mT + self.positions
        return self.head(self.norm(self.blocks(tokens)).mean(1))


class GatedConvolutions(nn.Module):
    """Causal, dilated and gated convolutions over characters, each added to its input. No norms."""

    def __init__(self, vocabulary: int, width: int = 64, layers: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.ZeroPad1d((2 * dilation, 0)),
                nn.Conv1d(width, 2 * width, 3, dilation=dilation),
                nn.GLU(dim=1),
            )
            for dilation in (2**depth for depth in range(layers))
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens).mT
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.mT)


def vit(where: data.Location) -> Task:
    """A small vision transformer on Fashion-MNIST."""
    return replace(
        fashion_mnist(where),
        model=VisionTransformer,
        schedule=schedules.warmup_linear,
        max_steps=STEPS,
        name="vit",
        note="A small vision transformer on Fashion-MNIST (Zalando, MIT).",
    )


def char_convolutions(where: data.Location) -> Task:
    """Gated convolutions on the characters of Penn Treebank."""
    return replace(character_task(where, GatedConvolutions, "char-convolutions"), max_steps=STEPS)
