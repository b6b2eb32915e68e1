"""Predicting the next character of Penn Treebank, for 1,200 steps of 32 windows of 64."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from wolfling.lab import data, models, schedules
from wolfling.lab.task import Batches, Task

STEPS, BATCH, LENGTH = 1200, 32, 64
SCORED_WINDOWS = 2048


def char_transformer(where: data.Location) -> Task:
    """A transformer of three layers on the characters of Penn Treebank."""
    return character_task(where, models.CharacterTransformer, "char-transformer")


def char_lstm(where: data.Location) -> Task:
    """An LSTM of one layer on the characters of Penn Treebank."""
    return character_task(where, models.CharacterLSTM, "char-lstm")


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy over every position of every window."""
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def character_task(where: data.Location, model: Callable[[int], nn.Module], name: str) -> Task:
    """Return the task for a model that is built from the size of its vocabulary."""
    train, validation, test = texts = data.read_ptb_characters(where)
    return Task(
        partial(model, max(int(text.max()) for text in texts) + 1),
        _windows(train, STEPS * BATCH, shuffle=True),
        _windows(validation, SCORED_WINDOWS),
        _windows(test, SCORED_WINDOWS),
        loss=next_token_loss,
        metric="loss",
        epochs=1,
        schedule=schedules.warmup_linear,
        name=name,
        note="Characters of Penn Treebank (Marcus et al. 1993; Mikolov et al. 2010).",
    )


def _windows(text: Tensor, most: int, shuffle: bool = False) -> Batches:
    """Cut a text into windows, and keep at most so many, spread evenly over it."""
    length = min(LENGTH, len(text) - 1)
    windows = text.unfold(0, length + 1, length)
    count = min(most, len(windows))
    windows = windows[torch.arange(count) * len(windows) // count]
    return Batches(windows[:, :-1], windows[:, 1:], BATCH, shuffle)
