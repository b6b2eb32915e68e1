"""Fine-tuning of pretrained transformers, which `transformers` fetches from Hugging Face."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from wolfling.lab import data, schedules
from wolfling.lab.data.topics import TOPICS, label_topics
from wolfling.lab.errors import InputError
from wolfling.lab.task import Batches, Task

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
PADDING = 0


class TopicClassifier(nn.Module):
    """MiniLM with a new linear head on the mean of a sentence's token states."""

    def __init__(self, train_embeddings: bool) -> None:
        super().__init__()
        self.encoder = _load("AutoModel", MINILM, add_pooling_layer=False)
        self.encoder.embeddings.requires_grad_(train_embeddings)
        self.head = nn.Linear(self.encoder.config.hidden_size, len(TOPICS))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != PADDING
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class NextToken(nn.Module):
    """distilgpt2 on part of its vocabulary, without dropout. Only the blocks train."""

    def __init__(self, vocabulary: Tensor) -> None:
        super().__init__()
        self.decoder = _load("AutoModel", DISTILGPT2, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        self.decoder.wte = nn.Embedding.from_pretrained(self.decoder.wte.weight[vocabulary])
        self.decoder.requires_grad_(False).h.requires_grad_()

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.decoder(tokens, use_cache=False).last_hidden_state
        return nn.functional.linear(states, self.decoder.wte.weight).transpose(1, 2)


class LengthBatches:
    """Batches of sentences of like length, which need little padding, in a shuffled order."""

    def __init__(self, examples: list[tuple[Tensor, int]], size: int) -> None:
        examples = sorted(examples, key=lambda example: len(example[0]))
        columns = (zip(*examples[i : i + size], strict=True) for i in range(0, len(examples), size))
        self.batches = [
            (pad_sequence(list(sentences), True, PADDING), torch.tensor(labels))
            for sentences, labels in columns
        ]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (self.batches[index] for index in torch.randperm(len(self)))

    def __len__(self) -> int:
        return len(self.batches)


def minilm(where: data.Location, train_embeddings: bool = False) -> Task:
    """MiniLM on four topics of Penn Treebank, for 150 steps of 16 sentences."""
    labelled = label_topics([words for text in data.read_ptb_sentences(where) for words in text])
    tokenizer = _load("AutoTokenizer", MINILM)
    examples = [(torch.tensor(tokenizer(text).input_ids), topic) for text, topic in labelled]
    train, rest = examples[:2_400], examples[2_400:]
    return Task(
        partial(TopicClassifier, train_embeddings),
        LengthBatches(train, 16),
        LengthBatches(rest[:800], 50).batches,
        LengthBatches(rest[800:], 50).batches,
        epochs=1,
        schedule=schedules.warmup_linear,
        name="minilm-embeddings" if train_embeddings else "minilm",
        note=f"{MINILM} on sentences of Penn Treebank (Marcus et al. 1993; Mikolov et al. 2010)."
        " The four topics are rule-labelled, by keywords that are then deleted.",
    )


def distilgpt2(where: data.Location) -> Task:
    """distilgpt2 on Penn Treebank, for 80 steps of 2 × 64 tokens."""
    tokenizer = _load("AutoTokenizer", DISTILGPT2)
    texts = ("\n".join(map(" ".join, text)) for text in data.read_ptb_sentences(where))
    tokens = [torch.tensor(tokenizer(text[:400_000], verbose=False).input_ids) for text in texts]
    vocabulary, numbers = torch.cat(tokens).unique(return_inverse=True)
    train, validation, test = numbers.split([len(text) for text in tokens])
    return Task(
        partial(NextToken, vocabulary),
        _windows(train, 160, size=2, shuffle=True),
        _windows(validation, 24, size=8),
        _windows(test, 48, size=8),
        metric="loss",
        epochs=1,
        schedule=schedules.warmup_linear,
        name="distilgpt2",
        note=f"{DISTILGPT2} on Penn Treebank (Marcus et al. 1993; Mikolov et al. 2010), with its"
        f" vocabulary cut to the {len(vocabulary):,} tokens in use.",
    )


def _windows(text: Tensor, count: int, **options: Any) -> Batches:
    """Take windows of 64 tokens at even distances, each with the tokens that follow."""
    starts = torch.linspace(0, len(text) - 65, count).long()
    windows = text[starts[:, None] + torch.arange(65)]
    return Batches(windows[:, :-1], windows[:, 1:], **options)


def _load(kind: str, name: str, **options: Any) -> Any:
    """Load a model or a tokenizer with the `transformers` class of this kind."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{name} needs transformers: pip install transformers") from error
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except OSError as error:
        raise InputError(f"Cannot load {name} from Hugging Face: {error}") from error
