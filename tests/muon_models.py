"""The models of Muon's stored checkpoints, and gradients that are the same on every machine."""

import torch
from torch import nn


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy_head = nn.Linear(8, 3)
        self.body = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU())
        self.value_head = nn.Linear(8, 2)

    def forward(self, x):
        return self.policy_head(hidden := self.body(x)), self.value_head(hidden)


class HeadFirst(nn.Module):
    """Its head and its last layer have one shape, so shapes cannot tell how they were grouped."""

    def __init__(self):
        super().__init__()
        self.head, self.first, self.last = (nn.Linear(6, 6, bias=False) for _ in range(3))

    def forward(self, x):
        return self.head(self.last(self.first(x)))


def decoder():
    return nn.Sequential(nn.Conv1d(2, 6, 3), nn.ConvTranspose1d(6, 4, 3), nn.Conv1d(4, 2, 1))


MODELS = {"two heads": TwoHeads, "head first": HeadFirst, "decoder": decoder}


def train(model, optimizer, schedule, steps):
    for step in steps:
        for number, param in enumerate(model.parameters()):
            angles = torch.arange(param.numel(), dtype=torch.float64) + 7 * step + number
            param.grad = angles.square().sin().float().view_as(param)
        optimizer.step()
        schedule.step()


def decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)
