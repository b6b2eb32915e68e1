"""Small models of every kind of layer, each with an input."""

import pytest
import torch
from torch import nn


class Recurrent(nn.Module):
    """An LSTM between an embedding and an output layer that share their weights."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(90, 32, padding_idx=0)
        self.lstm = nn.LSTM(32, 32, num_layers=2, batch_first=True)
        self.head = nn.Linear(32, 90)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.lstm(self.table(tokens))[0])


def dense():
    shared = nn.Linear(48, 48)
    layers = nn.Linear(40, 48), nn.ReLU(), shared, nn.Tanh(), shared, nn.Linear(48, 30)
    return nn.Sequential(*layers), torch.randn(6, 40)


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(8, 24, 3, stride=2, padding=2, dilation=2, padding_mode="reflect"),
        nn.BatchNorm2d(24),
        nn.Conv2d(24, 32, 3, padding="same", groups=2),
        nn.ConvTranspose2d(32, 16, 2),
        nn.Flatten(2),
        nn.Conv1d(16, 30, 5, bias=False),
    )
    return model.to(memory_format=torch.channels_last), torch.randn(6, 8, 9, 9)


def recurrent():
    return Recurrent(), torch.randint(90, (6, 5))


def attention():
    return nn.TransformerEncoderLayer(40, 4, 64, batch_first=True), torch.randn(6, 5, 40)


def bare():
    return nn.Linear(50, 40), torch.randn(6, 50)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[dense, convolutional, recurrent, attention, bare])
def build(request):
    """A function that returns a new model of one kind, in evaluation mode, and its input."""

    def build():
        model, inputs = request.param()
        return model.eval(), inputs

    return build
