"""Fine-tuning of MiniLM to tell the intent of a customer's query."""

from functools import partial

import torch
from torch import nn

from wolfling.lab import data, schedules
from wolfling.lab.data.banking77 import read_banking77
from wolfling.lab.task import Task
from wolfling.lab.tasks import pretrained

_HELD_OUT = 1_000


def banking77(where: data.Location) -> Task:
    """MiniLM on Banking77, with frozen embeddings, for two epochs in batches of 32 queries."""
    tokenizer = pretrained._load("AutoTokenizer", pretrained.MINILM)
    rest, test = (
        [
            (torch.tensor(tokenizer(text, truncation=True).input_ids), intent)
            for text, intent in part
        ]
        for part in read_banking77(where)
    )
    order = torch.randperm(len(rest), generator=torch.Generator().manual_seed(0))
    rest = [rest[index] for index in order]
    cut = len(rest) - min(_HELD_OUT, len(rest) // 4)
    return Task(
        partial(intent_classifier, 1 + max(intent for _, intent in test)),
        pretrained.LengthBatches(rest[:cut], 32),
        pretrained.LengthBatches(rest[cut:], 50).batches,
        pretrained.LengthBatches(test, 50).batches,
        epochs=2,
        schedule=schedules.warmup_linear,
        name="banking77",
        note=f"{pretrained.MINILM} on Banking77 (Casanueva et al. 2020, CC BY 4.0), trained on"
        f" {cut:,} queries.",
    )


def intent_classifier(intents: int = 77) -> nn.Module:
    """MiniLM with a new linear head on the mean of a query's token states."""
    model = pretrained.TopicClassifier(train_embeddings=False)
    model.head = nn.Linear(model.head.in_features, intents)
    return model
