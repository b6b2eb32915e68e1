"""Comparisons choose on validation data, search for rates and outlive divergence."""

from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
import torch

from wolfling.lab import Contender, Search, compare, evaluate, train
from wolfling.lab.errors import InputError
from wolfling.lab.notation import parse_contenders
from wolfling.lab.summary import report

ADAM = "torch.optim.Adam(lr=0.03)"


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


@pytest.mark.parametrize(
    ("optimizers", "options", "message"),
    [
        (f"{ADAM}, torch.optim.SGD(lr=[1, -1])", {}, "SGD lr=-1: Invalid learning rate"),
        ("torch.optim.SGD(momentun=1)", {}, "momentun"),
        (f"{ADAM}, {ADAM}", {}, "each of them once"),
        (ADAM, {"baseline": "SGD"}, "baseline must be one of"),
        (ADAM, {"seeds": 0}, "seeds must be"),
        (ADAM, {"device": "gpu"}, "Cannot use the device 'gpu'"),
    ],
)
def test_bad_settings_are_refused_before_any_run(toy, tmp_path, optimizers, options, message):
    with pytest.raises(InputError, match=message):
        compare(toy, optimizers, out=tmp_path, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("start", [1e-6, 1e4, 1e30])
def test_a_search_goes_on_until_the_best_rate_is_inside(toy, tmp_path, start):
    search = Search(start, factor=100 if start > 1e9 else 10, limit=30)
    contender = Contender("Adam", torch.optim.Adam, {"lr": search})
    [outcome] = compare(toy, [contender], seeds=1, out=tmp_path).outcomes
    rates = [options["lr"] for options in outcome.tried.values()]
    assert min(rates) < outcome.options["lr"] < max(rates)
    assert outcome.runs[0].validation["accuracy"] > 85


def test_only_a_missing_rate_is_searched_for(toy, tmp_path):
    bound = Contender("bound", partial(torch.optim.SGD, lr=1e-6))
    contenders = [*parse_contenders("torch.optim.SGD, torch.optim.Adam(lr=[1e-7, 1e-6])"), bound]
    comparison = compare(toy, contenders, seeds=1, out=tmp_path)
    free, listed, fixed = comparison.outcomes
    assert free.options["lr"] > 0.1
    assert (len(listed.search), len(fixed.search)) == (2, 1)
    assert "chosen, at the edge" in [row["result"] for row in report(comparison).sections[1].table]


def test_time_to_score_comes_from_finished_runs(toy, tmp_path):
    task = replace(toy, metric="loss")
    rates = {"slow": 0.003, "fast": 0.01, "stuck": 1e-6}
    contenders = [Contender(name, torch.optim.Adam, {"lr": lr}) for name, lr in rates.items()]
    times = compare(task, contenders, baseline="slow", seeds=2, out=tmp_path).time_to_score

    def by_hand(name, steps):
        short, adam = replace(task, max_steps=steps), partial(torch.optim.Adam, lr=rates[name])
        models = [train(short, adam, seed=seed).model for seed in (0, 1)]
        return fmean(evaluate(model, task, task.validation)["loss"] for model in models)

    assert times.target == pytest.approx(by_hand("slow", 20))
    steps = times.lengths["fast"].enough
    assert by_hand("fast", steps) <= times.target < by_hand("fast", steps - 1)
    assert min(times.lengths["slow"].runs) < times.lengths["slow"].enough == 20
    assert times.speedup("stuck") is None


def test_an_optimizer_gets_the_model_and_the_steps_if_it_asks(toy, tmp_path):
    def last_layer(model, total_steps, lr):
        return torch.optim.SGD([{"params": model[-1].parameters(), "steps": total_steps}], lr)

    comparison = compare(toy, [Contender("last", last_layer, {"lr": 1})], seeds=1, out=tmp_path)
    [group] = comparison.settings["optimizers"]["last"][0]["groups"]
    assert (group["steps"], len(group["params"])) == (20, 2)


def test_a_model_that_runs_would_share_is_refused(toy, tmp_path):
    body = torch.nn.Linear(4, 4)
    task = replace(toy, model=lambda: torch.nn.Sequential(body, torch.nn.Linear(4, 2)))
    with pytest.raises(InputError, match=r"the same 0\.weight.*deepcopy"):
        compare(task, ADAM, out=tmp_path)
    body.requires_grad_(False)
    assert compare(task, ADAM, seeds=1, out=tmp_path).outcomes[0].converged
