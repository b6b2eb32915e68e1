"""Does training in little memory end at the scores of ordinary training?"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

import wolfling as wf
from wolfling.lab.contenders import Contender
from wolfling.lab.data import Location
from wolfling.lab.task import Task
from wolfling.lab.tasks.images import cifar10
from wolfling.lab.tasks.intents import banking77
from wolfling.studies.reproduce.study import Study


def run_activations(study: Study, where: Location) -> None:
    """Train a CNN from scratch, and fine-tune MiniLM for an epoch under bfloat16 autocast."""
    cnn, minilm = cifar10(where), banking77(where)
    compare_memory(study, cnn, lr=5e-3)
    compare_memory(study, replace(minilm, model=partial(Autocast, minilm.model), epochs=1), lr=3e-4)


def compare_memory(study: Study, task: Task, lr: float) -> None:
    """Change nothing but what saves memory, at a rate that suits ordinary training."""
    contenders = [
        Contender("torch's AdamW", torch.optim.AdamW, {"lr": lr, "fused": True}),
        Contender("4-bit activations", in_little_memory, {"lr": lr, "bits": 4}),
    ]
    study.compare(task, contenders, "4-bit activations come with int8 state.")


def in_little_memory(model: nn.Module, lr: float, bits: int) -> wf.Optimizer:
    """AdamW with int8 state that steps in the backward pass, on compressed activations."""
    optimizer = wf.AdamW(model, lr, state_dtype=torch.int8)
    wf.step_in_backward(optimizer)
    wf.compress_activations(model, bits)
    return optimizer


class Autocast(nn.Module):
    """A new model that runs under bfloat16 autocast."""

    def __init__(self, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.model = build()

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return self.model(inputs).float()
