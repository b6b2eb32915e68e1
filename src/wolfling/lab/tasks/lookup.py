"""A synthetic task in which an embedding table holds most of what is learnt."""

import torch
from torch import Tensor, nn

from wolfling.lab import schedules
from wolfling.lab.task import Batches, Task

VOCABULARY, CLASSES, LENGTH, BATCH = 2_000, 10, 4, 128


class FirstTokenClassifier(nn.Module):
    """An embedding and an LSTM, as torch initialises them, with a head on the last state."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32)
        self.lstm = nn.LSTM(32, 128, batch_first=True)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        return self.head(states[:, -1])


def lookup() -> Task:
    """Give the class of the first of four tokens. Each token's class is drawn once.

    The embedding starts at about 20 times the scale of the other weights, which misleads any
    method that compares magnitudes across layers.
    """
    generator = torch.Generator().manual_seed(0)
    classes = torch.randint(CLASSES, (VOCABULARY,), generator=generator)
    zipf = 1 / torch.arange(1, VOCABULARY + 1)

    def part(batches: int, shuffle: bool = False) -> Batches:
        draws = torch.multinomial(zipf, batches * BATCH * LENGTH, True, generator=generator)
        tokens = draws.view(-1, LENGTH)
        return Batches(tokens, classes[tokens[:, 0]], BATCH, shuffle)

    return Task(
        FirstTokenClassifier,
        part(800, shuffle=True),
        part(80),
        part(80),
        epochs=1,
        schedule=schedules.warmup_linear,
        name="lookup",
        note="An embedding and an LSTM on synthetic tokens with Zipf's distribution.",
    )
