"""Comparisons choose on validation data, outlive divergence, and resume."""

from dataclasses import replace

import pytest
import torch

from wolfling.lab import compare
from wolfling.lab.errors import InputError

ADAM = "torch.optim.Adam(lr=0.03)"


def numbers(comparison):
    return [(run.losses, run.test) for outcome in comparison.outcomes for run in outcome.runs]


def test_the_search_chooses_on_validation_data(toy, tmp_path):
    contrary = [(inputs, 1 - labels) for inputs, labels in toy.validation]
    search = "torch.optim.Adam(lr=[1e-9, 0.03])"
    for validation, chosen in ((toy.validation, "lr=0.03"), (contrary, "lr=1e-09")):
        result = compare(replace(toy, validation=validation), search, seeds=2, out=tmp_path)
        assert result.outcomes[0].chosen == chosen
        assert [run.seed for run in result.outcomes[0].runs] == [0, 1]


def test_the_others_go_on_when_one_diverges(toy, tmp_path):
    optimizers = "torch.optim.SGD(lr=1e30), torch.optim.SGD(lr=[1e30, 1])"
    lost, found = compare(toy, optimizers, seeds=2, out=tmp_path).outcomes
    assert [run.test for run in lost.runs] == [None, None]
    assert found.chosen == "lr=1"
    assert all(run.test["accuracy"] > 85 for run in found.runs)


def test_an_interrupted_run_continues_to_the_same_numbers(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("wolfling.lab.runs.CHECKPOINT_SECONDS", 0)
    calls, stop_at = 0, None

    def loss(outputs, labels):
        nonlocal calls
        calls += 1
        if calls == stop_at:
            raise KeyboardInterrupt
        return toy.loss(outputs, labels)

    task = replace(toy, loss=loss)
    whole = compare(task, ADAM, seeds=2, out=tmp_path / "whole")
    needed, stop_at, calls = calls, calls - 15, 0
    with pytest.raises(KeyboardInterrupt):
        compare(task, ADAM, seeds=2, out=tmp_path)
    resumed = compare(task, ADAM, seeds=2, out=tmp_path)
    assert numbers(resumed) == numbers(whole)
    assert calls <= needed + 9  # At most one epoch of 8 batches is repeated, and the rehearsal.
    assert {path.suffix for path in (tmp_path / "runs").iterdir()} == {".json"}


@pytest.mark.parametrize(
    "change",
    [
        lambda toy: {"epochs": 2},
        lambda toy: {"clip": 0.01},
        lambda toy: {"schedule": lambda step, total: 1},
        lambda toy: {"loss": lambda outputs, labels: 2 * toy.loss(outputs, labels)},
        lambda toy: {"model": lambda: toy.model().append(torch.nn.Tanh())},
        lambda toy: {"test": toy.validation},
    ],
)
def test_a_changed_task_is_neither_reused_nor_written_over(toy, tmp_path, change):
    first = compare(toy, ADAM, seeds=1, out=tmp_path)
    second = compare(replace(toy, **change(toy)), ADAM, seeds=1, out=tmp_path)
    assert numbers(second) != numbers(first)
    assert compare(toy, ADAM, seeds=1, out=tmp_path).outcomes == first.outcomes


@pytest.mark.parametrize(
    ("optimizers", "options", "message"),
    [
        (f"{ADAM}, torch.optim.SGD(lr=[1, -1])", {}, "SGD lr=-1: Invalid learning rate"),
        ("torch.optim.SGD(momentun=1)", {}, "momentun"),
        (f"{ADAM}, {ADAM}", {}, "each of them once"),
        (ADAM, {"seeds": 0}, "seeds must be"),
        (ADAM, {"device": "gpu"}, "Cannot use the device 'gpu'"),
    ],
)
def test_bad_settings_are_refused_before_any_run(toy, tmp_path, optimizers, options, message):
    with pytest.raises(InputError, match=message):
        compare(toy, optimizers, out=tmp_path, **options)
    assert list(tmp_path.iterdir()) == []


def test_a_damaged_result_is_named(toy, tmp_path):
    compare(toy, ADAM, seeds=1, out=tmp_path)
    [path] = (tmp_path / "runs").iterdir()
    path.write_text("{")
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        compare(toy, ADAM, seeds=1, out=tmp_path)
