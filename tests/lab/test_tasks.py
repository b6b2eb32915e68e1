"""The built-in models and tasks are the published ones, and bad tasks are refused."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from wolfling.lab import load_task, models
from wolfling.lab.errors import InputError
from wolfling.lab.tasks.images import crop_and_flip
from wolfling.lab.tasks.text import language_task


@pytest.mark.parametrize(
    ("build", "weights"),
    [
        (models.lenet5, 44_426),
        (models.resnet34, 21_282_122),
        (models.densenet121, 6_956_298),
        (partial(models.LanguageModel, 1), 5_293_200),
        (partial(models.LanguageModel, 2), 13_632_400),
        (partial(models.LanguageModel, 3), 24_221_600),
    ],
)
def test_published_sizes(build, weights):
    with torch.device("meta"):
        assert sum(p.numel() for p in build().parameters()) == weights


@pytest.mark.parametrize(
    ("name", "dataset"),
    [
        ("mnist", "mnist"),
        ("fashion-mnist", "mnist"),
        ("cifar10", "cifar10"),
        ("ptb", "ptb"),
        ("mobilenet", "mnist"),
        ("char-transformer", "ptb"),
        ("char-lstm", "ptb"),
    ],
)
def test_every_weight_of_a_task_gets_a_gradient(files, write, name, dataset):
    task = load_task(name, write(files[dataset]))
    model = task.model()
    inputs, targets = next(iter(task.train))
    task.loss(model(inputs), targets).backward()
    assert all(p.grad.any() for p in model.parameters())


def test_the_parts_of_digits_are_disjoint_and_complete():
    task = load_task("digits")
    images = torch.cat([x for part in (task.train, task.validation, task.test) for x, _ in part])
    assert len(images) == len(images.unique(dim=0)) == 1797


def test_a_short_cifar10_test_batch_is_replaced_and_reported(files, write):
    short = {"test_batch.bin": files["cifar10"]["test_batch.bin"][:3073]}
    task = load_task("cifar10", write(files["cifar10"] | short))
    assert "held out" in task.note
    assert [len(part.inputs) for part in (task.train, task.validation, task.test)] == [18, 5, 7]


def test_each_augmented_image_is_a_shifted_or_mirrored_original():
    images = torch.rand(8, 3, 8, 8)
    padded = torch.nn.functional.pad(images, [4] * 4)
    for source, result in zip(padded, crop_and_flip(images), strict=True):
        crops = [source[:, i : i + 8, j : j + 8] for i in range(9) for j in range(9)]
        assert any(result.equal(crop) or result.equal(crop.flip(-1)) for crop in crops)


def test_the_target_is_the_next_token():
    task = language_task([torch.arange(200)] * 3, length=4, layers=1)
    assert [len(inputs) for inputs, _ in task.train] == [4, 4, 1]
    assert all(targets.equal(inputs.flatten() + 1) for inputs, targets in task.train)


@pytest.mark.parametrize("build", [models.CharacterTransformer, models.CharacterLSTM])
def test_a_character_model_cannot_see_later_characters(build):
    model, tokens = build(9), torch.randint(9, (2, 8))
    torch.testing.assert_close(model(tokens)[:, :5], model(tokens[:, :5]))


def test_the_language_model_remembers_earlier_windows():
    model = models.LanguageModel(2, vocabulary=9, width=4, hidden=5)
    tokens = torch.randint(9, (6, 2))
    whole = model.eval()(tokens)
    model.eval()
    torch.testing.assert_close(torch.cat([model(tokens[:2]), model(tokens[2:])]), whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "function that builds"),
        ({"validation": []}, "validation must be"),
        ({"train": iter([])}, "train must be"),
        ({"metric": "f1"}, "metric must be"),
        ({"epochs": 0}, "epochs must be"),
    ],
)
def test_a_bad_task_is_refused(toy, change, message):
    with pytest.raises(InputError, match=message):
        replace(toy, **change)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnits", "Choose from digits"),
        ("no_such_module:task", "No module named"),
        ("os:no_such_function", "no attribute"),
        ("os:getcwd", "must return a wolfling.lab.Task, not str"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        load_task(name)


def test_a_data_folder_is_not_silently_ignored():
    with pytest.raises(InputError, match="loads its own"):
        load_task("os:getcwd", data="folder")
