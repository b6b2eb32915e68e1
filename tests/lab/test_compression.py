"""Compression studies, and `wolfling compress`."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

import wolfling as wf
from wolfling.cli import app
from wolfling.compress import prune
from wolfling.lab import Contender, evaluate, models, train
from wolfling.lab.compression import compress, report
from wolfling.lab.compression.gradual import GradualPruning
from wolfling.lab.errors import InputError


def sgd(lr):
    return Contender("SGD", torch.optim.SGD, {"lr": lr})


@pytest.fixture
def task(toy):
    return replace(toy, model=partial(models.mlp, 4, 40, 40, 2))


@pytest.mark.parametrize("by", ["weight", "filter"])
def test_gradual_pruning_follows_its_cubic_and_never_regrows(task, by):
    model, zeros = task.model(), []

    def watch(_):
        zeros.append(model[3].weight == 0 if by == "weight" else ~model[3].weight.any(1))

    long = replace(task, model=lambda: model, epochs=20)
    channels = wf.channels(model, torch.randn(2, 4)) if by == "filter" else None
    pruning = GradualPruning(model, 0.8, 100, 1e-2, channels=channels)
    train(long, lambda _: pruning, after_step=watch)
    shares = [float(zeros[step - 1].float().mean()) for step in (10, 42, 71, 100)]
    assert shares == pytest.approx([0, 0.8 * (1 - (28 / 60) ** 3), 0.8, 0.8], abs=0.01)
    assert torch.equal(zeros[41] & zeros[-1], zeros[41])


def test_a_point_is_what_training_and_pruning_by_hand_give(task, tmp_path):
    study = compress(task, levels=[0.99], methods=[sgd([0.1])], seeds=2, out=tmp_path)
    model = train(task, partial(torch.optim.SGD, lr=0.1), seed=1).model
    dense, point = study.points
    assert point.seeds[1].test == evaluate(prune(model, 0.99), task, task.test)
    assert point.seeds[1].file_bytes < dense.seeds[1].file_bytes / 3
    assert point.seeds[1].sparsity == pytest.approx(1 - wf.summary(prune(model, 0.99)).total.kept)


def test_the_rate_that_validates_best_is_chosen_past_one_that_diverges(task, tmp_path):
    methods, rates = [sgd(1)], [1e-6, 0.5, 1e30]
    study = compress(task, levels=[0.1], methods=methods, rates=rates, seeds=1, out=tmp_path)
    assert study.points[1].lr == 0.5


def test_a_diverged_method_is_reported_as_such(task, tmp_path):
    study = compress(task, methods=[sgd([1e30])], seeds=1, out=tmp_path)
    [section] = report(study).sections
    assert [row["diverged"] for row in section.table] == ["", "1 of 1", "1 of 1", "1 of 1"]


@pytest.mark.parametrize(
    ("plan", "goals"), [({}, {0.9}), ({"aim": 0.7}, {0.7}), ({"per_level": True}, {0.5, 0.9})]
)
def test_runs_aim_at_the_right_levels_and_are_not_repeated(task, tmp_path, plan, goals):
    def aiming(model, aim, lr):
        return torch.optim.SGD([{"params": model.parameters(), "aim": aim}], lr)

    options = {"levels": [0.9, 0.5], **plan, "rates": [1], "seeds": 1, "out": tmp_path}
    first, again = (compress(task, methods=[Contender("SGD", aiming)], **options) for _ in "12")
    assert {run["groups"][0]["aim"] for run in first.settings["optimizers"]["SGD"]} == goals
    assert again.points == first.points
    assert again.reuse.startswith(f"Reused {1 + len(goals)} of {1 + len(goals)} runs")


def test_every_built_in_method_reaches_its_level(task, tmp_path):
    dense, *points = compress(task, levels=[0.9], rates=[1], seeds=1, out=tmp_path).points
    assert len(points) >= 7
    assert all(p.seeds[0].file_bytes < dense.seeds[0].file_bytes / 2 for p in points)


def test_each_method_searches_for_its_rate_at_the_deepest_level(task, tmp_path):
    def timid(model, level, lr):
        return torch.optim.Adam([{"params": model.parameters(), "level": level}], lr / 1000)

    methods = [Contender("timid", timid)]
    found = compress(task, levels=[0.2, 0.5], methods=methods, seeds=1, out=tmp_path)
    dense, shallow, deep = found.points
    assert shallow.lr == deep.lr > 50 * dense.lr
    assert deep.seeds[0].validation["accuracy"] > 85
    levels = [run["groups"][0]["level"] for run in found.settings["optimizers"]["timid"]]
    assert levels.count(0.2) == 1 < levels.count(0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": [95]}, r"each level must be a number in \(0, 1\)"),
        ({"levels": []}, "1 to 100 levels"),
        ({"rates": [-1]}, "each rate must be"),
        ({"by": "rank", "methods": ["gradual"]}, "method must be one of 'wolfling', 'adamw'"),
        ({"methods": ["adam", "adam"]}, "each of them once"),
        ({"by": "rank", "levels": [0.99]}, "is too small"),
        ({"aim": 0.9, "per_level": True}, "not both"),
        ({"seeds": 0}, "seeds must be"),
    ],
)
def test_bad_settings_are_refused_before_training(task, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compress(task, out=tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("by", "level"), [("weight", "0.98"), ("filter", "0.8"), ("rank", "0.9")])
def test_on_digits_our_method_beats_compressing_adams_model(tmp_path, by, level):
    options = "--methods wolfling,adam --epochs 8 --seeds 1 --rates 1 --out"
    command = f"compress digits --by {by} --levels {level} {options}".split()
    outcome = CliRunner().invoke(app, [*command, str(tmp_path)], catch_exceptions=False)
    [folder] = tmp_path.glob("compress-*")
    dense, ours, *_, adam = json.loads((folder / "results.json").read_bytes())["tables"]["digits"]
    assert ours["accuracy"]["mean"] > max(80, adam["accuracy"]["mean"] + 10)
    assert ours["file (bytes)"] < dense["file (bytes)"] / 4
    assert ours["method"] in outcome.output
    assert (folder / "1-digits.png").read_bytes().startswith(b"\x89PNG")
