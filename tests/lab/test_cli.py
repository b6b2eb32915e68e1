"""The command, as a user runs it."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from support import FASTEST

from wolfling.__main__ import main
from wolfling.lab import demo, models

OWN_TASK = """
import os, torch
from wolfling.lab import Batches, Task, runs

def loss(outputs, targets):
    loss.calls += 1
    if loss.calls == 60 and "DIE" in os.environ:
        os._exit(9)
    return torch.nn.functional.mse_loss(outputs, targets)

def task():
    loss.calls = 0
    if "DIE" in os.environ:
        runs.CHECKPOINT_SECONDS = 0
    inputs = torch.randn(40, 3)
    batches = Batches(inputs, inputs.sum(1, keepdim=True), 10, shuffle=True)
    return Task(lambda: torch.nn.Linear(3, 1), batches, batches, batches, loss, "loss", epochs=4)
"""


def test_compare_learns_digits_on_the_fused_path(results, tmp_path):
    found = results("compare", "digits", "--epochs", "1", "--seeds", "1", out=tmp_path)
    rows = found["tables"]["digits"]
    assert [row["optimizer"] for row in rows] == [
        "AdamW",
        "SpectralFWAdaBound",
        "Muon",
        "FWAdaBound",
        "GSAdam",
    ]
    adamw, *others = found["tables"]["Time to the baseline's score"]
    reached = [row for row in others if row["steps"]]
    target = found["data"][0]["runs"][0]["epochs"][-1]["validation"]["accuracy"]
    assert reached
    for row in reached:
        assert row["speed-up"] == pytest.approx(adamw["time (s)"]["mean"] / row["time (s)"]["mean"])
        assert row["validation accuracy"]["mean"] >= target
    assert all(row["accuracy"]["mean"] > 70 and row["back end"] == FASTEST for row in rows)
    assert rows[3]["state (bytes)"] == pytest.approx(12 * 50_826, rel=0.01)


def test_a_users_task_survives_a_kill(results, tmp_path, monkeypatch):
    (tmp_path / "own_task.py").write_text(OWN_TASK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    command = ["compare", "own_task:task", "--seeds", "2", "--optimizers", "FWAdaBound(lr=1e-3)"]
    environment = os.environ | {"DIE": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run([sys.executable, "-m", "wolfling", *command], env=environment)
    assert killed.returncode == 9
    assert sorted(path.suffix for path in tmp_path.glob("results/runs/*")) == [".json", ".pt"]

    resumed, unbroken = (results(*command, out=tmp_path / out) for out in ("results", "unbroken"))
    assert not list(tmp_path.glob("results/runs/*.pt"))
    for ours, theirs in zip(resumed["data"][0]["runs"], unbroken["data"][0]["runs"], strict=True):
        assert (ours["losses"], ours["test"]) == (theirs["losses"], theirs["test"])


def test_bad_input_is_one_line_without_a_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["wolfling", "compare", "mnist", "--data", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"^wolfling: mnist needs train-images.*--download\.$"):
        main()


def test_without_the_extra_the_command_names_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "wolfling.cli", raising=False)
    monkeypatch.setitem(sys.modules, "typer", None)
    with pytest.raises(SystemExit, match=r"'lab' extra \(typer is missing\)"):
        main()


def test_the_demo_ends_by_saying_what_happened(toy, tmp_path, monkeypatch, capsys):
    task = replace(toy, model=partial(models.mlp, 4, 40, 40, 2), epochs=1)
    monkeypatch.setattr(demo, "load_task", lambda _: task)
    demo.demo(seeds=1, out=tmp_path)
    training, pruning, where = capsys.readouterr().out.splitlines()[-3:]
    assert "validates best" in training
    assert pruning.startswith("With 90% of the weights pruned")
    assert Path(where.removeprefix("Report: ")).with_name("1-overview.png").exists()
