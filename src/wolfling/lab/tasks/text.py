"""Language modelling on Penn Treebank."""

from functools import partial

from torch import Tensor

from wolfling.lab import data, models
from wolfling.lab.task import Task


def ptb(where: data.Location) -> Task:
    """A narrow LSTM of two layers on Penn Treebank."""
    return language_task(data.read_ptb(where), layers=2, width=96, hidden=192, regularization=0.25)


def language_task(texts: list[Tensor], *, length: int = 70, **shape: float) -> Task:
    """Predict each next token of three texts, with a `LanguageModel` of the given shape."""
    vocabulary = max(int(text.max()) for text in texts) + 1
    train, validation, test = (_windows(text, 20, length) for text in texts)
    return Task(
        partial(models.LanguageModel, vocabulary=vocabulary, **shape),  # type: ignore[arg-type]
        train,
        validation,
        test,
        metric="perplexity",
        epochs=2,
        clip=0.25,
        name="ptb",
        note="Penn Treebank (Marcus et al. 1993; Mikolov et al. 2010).",
    )


def _windows(text: Tensor, streams: int, length: int) -> list[tuple[Tensor, Tensor]]:
    """Cut a text into parallel streams, and those into consecutive windows with their targets."""
    columns = text[: len(text) // streams * streams].view(streams, len(text) // streams).T
    starts = range(0, len(columns) - 1, length)
    return [(columns[:-1][t : t + length], columns[1:][t : t + length].flatten()) for t in starts]
