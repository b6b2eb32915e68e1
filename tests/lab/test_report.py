"""Reports hold the measurements, and users' text stays text in them."""

import csv
import json
import re

import numpy as np
import pytest
import torch

from wolfling.files import atomic
from wolfling.lab import Contender, compare
from wolfling.lab.report import Estimate
from wolfling.lab.summary import report

AWKWARD = r"=<script>[/bold]$\oops$"


def test_the_files_of_a_report(toy, tmp_path, capsys):
    contenders = [
        Contender(AWKWARD, torch.optim.Adam, {"lr": [0.01, 0.03]}),
        Contender("lost", torch.optim.SGD, {"lr": 1e30}),
    ]
    comparison = compare(toy, contenders, seeds=3, out=tmp_path)
    report(comparison).publish(tmp_path)
    [page] = tmp_path.glob("*/report.html")
    html = page.read_text(encoding="utf-8")
    assert AWKWARD in capsys.readouterr().out
    assert "=&lt;script&gt;" in html
    assert "<script" not in html
    assert torch.__version__ in html
    assert re.findall(r'(?:src|href)="(\w+)', html) == ["data", "data"]

    losses = [run.test["loss"] for run in comparison.outcomes[0].runs]
    first, second = csv.DictReader((page.parent / "1-toy.csv").read_text().splitlines())
    assert first["optimizer"] == "'" + AWKWARD
    assert float(first["loss"]) == pytest.approx(np.mean(losses))
    assert float(first["loss sd"]) == pytest.approx(np.std(losses, ddof=1))
    assert (second["loss"], second["diverged"]) == ("", "3 of 3")

    results = json.loads((page.parent / "results.json").read_bytes(), parse_constant=pytest.fail)
    assert results["format"] == 1
    assert [run["test"]["loss"] for run in results["data"][0]["runs"]] == losses


@pytest.mark.parametrize(
    ("values", "text"),
    [([98.1, 98.5], "98.30 ± 0.28"), ([0.04321], "0.0432"), ([0.0], "0"), ([3e-9], "3e-09")],
)
def test_estimates_as_text(values, text):
    assert str(Estimate.of(values)) == text


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(TypeError), atomic(path) as file:
        file.writelines([b"half", None])
    assert [(p, p.read_text()) for p in tmp_path.iterdir()] == [(path, "old")]
