"""The tasks on which sparse training is compared. Tiny transformers stand in for real ones."""

import pytest
import torch
import transformers

from wolfling.lab import load_task
from wolfling.lab.data.topics import label_topics
from wolfling.lab.errors import InputError
from wolfling.lab.tasks import pretrained

WORDS = [f"w{n}" for n in range(40)]


@pytest.fixture
def corpus(tmp_path, write, monkeypatch):
    """Save tiny models under the tasks' names, and return a folder of sentences on each topic."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(vocabulary)})
    shape = {"vocab_size": 45, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    for name, config in (
        ("MINILM", transformers.BertConfig(intermediate_size=8, **shape)),
        ("DISTILGPT2", transformers.GPT2Config(**shape)),
    ):
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        monkeypatch.setattr(pretrained, name, str(tmp_path / name))
    keywords = ["judge", "senate", "profit", "bond"]
    lines = [
        " ".join([keywords[n % 4], *(WORDS[n // 30**i % 30] for i in range(4 + n % 3))])
        for n in range(3_300)
    ]
    names = ["ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"]
    return write({name: "\n".join(lines[i::3]).encode() for i, name in enumerate(names)}, "ptb")


def test_a_sentence_is_labelled_by_its_one_topic_and_loses_the_keywords():
    sentences = [
        "the judge sent <unk> to prison again",
        "the judge sent N to prison again",
        "the judge priced the bond too high",
        "no keyword stands in this one",
        "the senate met",
        "the senate met late on friday",
        "profit rose N % in the year",
        "the bond was priced at par",
    ]
    assert label_topics([sentence.split() for sentence in sentences]) == [
        ("the sent to again", 0),
        ("the met late on friday", 1),
        ("rose % in the year", 2),
        ("the was priced at par", 3),
    ]


@pytest.mark.parametrize(
    ("name", "steps", "frozen"),
    [("minilm", 150, "embeddings"), ("minilm-embeddings", 150, "?"), ("distilgpt2", 80, ".w")],
)
def test_a_pretrained_task_trains_what_it_should(corpus, name, steps, frozen):
    task = load_task(name, corpus)
    model = task.model()
    inputs, targets = next(iter(task.train))
    task.loss(model(inputs), targets).backward()
    assert len(task.train) == steps
    for key, weight in model.named_parameters():
        if weight.ndim == 2:
            assert (weight.grad is None) == (frozen in key.removesuffix(".weight")), key


def test_padding_does_not_change_a_topic(corpus):
    model, tokens = load_task("minilm", corpus).model().eval(), torch.randint(5, 45, (2, 6))
    torch.testing.assert_close(model(torch.nn.functional.pad(tokens, (0, 3))), model(tokens))


def test_a_model_that_cannot_be_loaded_is_named(corpus, monkeypatch):
    monkeypatch.setattr(pretrained, "MINILM", str(corpus / "absent"))
    with pytest.raises(InputError, match=r"Cannot load .*absent"):
        load_task("minilm", corpus)


def test_the_first_token_alone_decides_a_lookup():
    task = load_task("lookup")
    parts = (task.train, task.validation, task.test)
    pairs = torch.cat([torch.stack([part.inputs[:, 0], part.targets], 1) for part in parts])
    assert len(pairs.unique(dim=0)) == len(pairs[:, 0].unique()) > 1_900
    assert task.model()(task.test.inputs[:5]).shape == (5, 10)
