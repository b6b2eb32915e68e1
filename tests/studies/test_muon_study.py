"""The study of Muon's time to AdamW's score."""

from dataclasses import replace

import pytest
import torch
from support import feed, parameters

import wolfling as wf
from wolfling.studies.reproduce import muon, muon_step
from wolfling.studies.reproduce.study import Study


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ({40: 3.0, 50: 1.0}, 45),
        ({50: 2.5, 60: 2.0, 100: 1.0}, 60),
        ({10: 1.0}, 10),
        ({50: 3.0}, None),
    ],
)
def test_steps_are_interpolated_and_never_extrapolated(errors, expected):
    assert muon.steps_needed(errors, 2.0) == expected


def test_the_lengths_that_are_run_bracket_adamws_score(toy, tmp_path, monkeypatch):
    task = replace(toy, metric="loss", epochs=4)
    monkeypatch.setattr(muon, "TASKS", {"cifar10": lambda where: task})
    monkeypatch.setattr(muon, "ADAMW", muon.ADAMW.at(weight_decay=1))  # One that Muon can beat.
    monkeypatch.setattr(muon, "iteration_times", lambda *_: [[2.0, 4.0], [3.0, 6.0]])
    muon.run_muon(study := Study("Muon", 1, tmp_path), None, ["cifar10"])
    study.publish()
    (time,), scores, _ = (section.table for section in study.sections)
    target = scores[0]["loss"].mean
    ours = {row["steps"]: row["loss"].mean for row in scores if row["optimizer"] == "Muon"}
    enough = min(steps for steps, loss in ours.items() if loss <= target)
    assert min(ours) < enough
    assert min(ours) <= time["Muon (steps)"] <= enough
    expected = time["AdamW (steps)"] / time["Muon (steps)"] / 1.5
    assert time["times sooner"] == pytest.approx(expected, rel=0.2)


def test_the_float32_loop_that_is_timed_takes_muons_step():
    (ours,), (theirs,) = parameters((8, 20)), parameters((8, 20))
    feed(wf.Muon([ours], 1e-3, 0.1, 0.95, adjust_lr_fn=None), 1)
    theirs.grad = ours.grad
    muon_step._float32_step([theirs], [torch.zeros(8, 20)])
    torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-7)
