"""The reproductions run end to end on tiny data, and their parts match outside references."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import wolfling as wf
from wolfling.lab import models
from wolfling.studies.reproduce import reddi, regret, small_state, surfaces
from wolfling.studies.reproduce.gradient_sensitive import paper_contenders
from wolfling.studies.reproduce.normalized_factor import MomentumSensitiveAdam, run_factor
from wolfling.studies.reproduce.study import Study
from wolfling.studies.reproduce.workloads import WORKLOADS


@pytest.fixture(autouse=True)
def _skip_rendering(monkeypatch):
    """Figures are still drawn. Turning them into pixels is slow, and tested with the reports."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.mark.parametrize(
    ("surface", "least", "reached"),
    list(zip(surfaces.SURFACES, (0, 0, -78.33233), (0.01006, 0.004024, -78.332), strict=True)),
)
def test_gs_adam_on_the_test_functions(surface, least, reached):
    assert surface.function(*torch.tensor(surface.minimum)).item() == pytest.approx(least)
    [gs_adam] = (c for c in paper_contenders(math.e) if c.name == "GS-Adam")
    end = surfaces.descend(surface, gs_adam)[-1]
    assert surface.function(*end).item() == pytest.approx(reached, rel=1e-3)


def test_gradient_sensitive(results, files, write, tmp_path, monkeypatch):
    monkeypatch.setattr(surfaces, "STEPS", 3)
    command = ("reproduce", "gradient-sensitive", "--seeds", 1, "--data", write(files["mnist"]))
    tables = results(*command, out=tmp_path)["tables"]
    assert [len(table) for table in tables.values()] == [21, 9, 9, 3]
    losses = {row["optimizer"]: row["loss"] for row in tables["MNIST, summed squared error"]}
    assert tables["Bases"][-1]["loss"] == losses["GS-Adam"] != losses["Adam"]


@pytest.mark.parametrize(
    ("budget", "rates", "title"),
    [("reduced", 3, "narrow 1-layer LSTM"), ("paper", 5, "1-layer LSTM")],
)
def test_fwadabound(results, files, write, tmp_path, monkeypatch, budget, rates, title):
    def shrunk(where, load=WORKLOADS["lstm1"]):
        workload = load(where)
        narrow = replace(workload.narrow, epochs=1)
        return replace(workload, narrow=narrow, full=replace(narrow, name=workload.full.name))

    monkeypatch.setitem(WORKLOADS, "lstm1", shrunk)
    options = ("--budget", budget, "--network", "lstm1", "--seeds", 1)
    found = results(
        "reproduce", "fwadabound", *options, "--data", write(files["ptb"]), out=tmp_path
    )
    assert budget in found["title"]
    assert len(found["tables"][f"{title}: search"]) == 7 * rates
    assert found["tables"]["Step times"][0]["nuclear, AdaBound"] > 0
    assert found["tables"]["State"][0]["AdaBound"] == pytest.approx(8, rel=0.01)
    assert found["tables"]["State"][0]["FWAdaBound"] == pytest.approx(12, rel=0.01)
    assert len(list(tmp_path.glob("*/*figure-4*.png"))) == 1


def test_the_factor_is_also_given_fewer_steps(toy, tmp_path):
    study = Study("factor", 1, tmp_path)
    run_factor(study, replace(toy, epochs=5), [0.01], [0.01])
    assert [row["steps"] for row in study.sections[-1].table] == [25] * 5 + [20]


def test_only_the_states_type_differs(toy, tmp_path):
    study = Study("states", 1, tmp_path)
    wide = replace(toy, model=partial(models.mlp, 4, 300, 2))
    small_state.compare_states(study, wide, {wf.Adam: 0.01})
    small_state.prune_with_states(study, wide)
    trained, pruned = (section.table for section in study.sections)
    sizes = [row["state (bytes)"] / 2102 for row in trained]
    assert sizes == pytest.approx([8, 4, 2], rel=0.05)
    assert len({row["loss"].mean for row in trained}) == len(pruned) - 1 == 3


def test_the_momentum_factor_stretches_adams_move():
    ours, adams = (torch.zeros(2, requires_grad=True) for _ in range(2))
    for x, kind in ((ours, MomentumSensitiveAdam), (adams, torch.optim.Adam)):
        optimizer = kind([x], lr=1)
        for gradient in ([10.0, 10.0], [1.0, -1.0]):  # The momentum is 1 after the first.
            x.grad = torch.tensor(gradient)
            optimizer.step()
    assert ((ours + 1) / (adams + 1)).tolist() == pytest.approx([15 / 8, 1 / 8], rel=1e-4)


def test_regret(results, tmp_path, monkeypatch):
    quadratics = regret._problems()[:1]  # Each further set would compile kernels of its own.
    monkeypatch.setattr(regret, "_problems", lambda: quadratics)
    tables = results("reproduce", "regret", "--rounds", 80, "--seeds", 1, out=tmp_path)["tables"]
    rows = {row["optimizer"]: row for row in tables["Regret"]}
    assert 0 < rows["OGD"]["regret"]["mean"] < 1.5 * 4.4 * 6.4 * 80**0.5  # Zinkevich's 1.5·G·D·√T.
    assert all(0 < row["slope"]["mean"] < 1 for row in rows.values())
    assert len(tables["Reddi's counterexample"]) == 5


def test_on_reddis_problem_adam_goes_the_wrong_way_and_fwadabound_the_right_one(tmp_path):
    study = Study("Reddi", 1, tmp_path)
    reddi.run_reddi(study, periods=60)
    means = {name: torch.tensor(game["means"]) for name, game in study.data["Reddi"].items()}
    assert means["Adam"][-1] > 0.3
    for name in ("FWAdaBound, η = 4e-4", "as printed, η = 4e-4"):
        assert (means[name].diff() < 0).all()
        assert means[name][-1] < -0.03
