"""The study of Muon's time to AdamW's score."""

from dataclasses import replace

import pytest
import torch
from support import feed, parameters

import wolfling as wf
from wolfling.studies.reproduce import muon, muon_step, unseen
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
    monkeypatch.setitem(muon.PROTOCOLS, "toy", muon.Protocol(lambda _: task, (0.04, 0.2, 0.4)))
    monkeypatch.setattr(muon, "ADAMW", muon.ADAMW.at(weight_decay=1))  # One that can be beaten.
    monkeypatch.setattr(muon, "iteration_times", lambda *_: [[2.0, 4.0], [3.0, 6.0], [4.0, 8.0]])
    muon.run_muon(study := Study("Muon", 1, tmp_path), None, ["toy"])
    study.publish()
    times, scores, _ = (section.table for section in study.sections)
    target = scores[0]["loss"].mean
    for time, cost in zip(times, (1.5, 2), strict=True):
        rows = (row for row in scores if row["optimizer"] == time["optimizer"])
        ours = {row["steps"]: row["loss"].mean for row in rows}
        enough = min(steps for steps, loss in ours.items() if loss <= target)
        assert min(ours) < enough
        assert min(ours) <= time["steps"] <= enough
        expected = time["AdamW (steps)"] / time["steps"] / cost
        assert time["times sooner"] == pytest.approx(expected, rel=0.1)


def test_the_convolutions_over_characters_do_not_see_ahead():
    model, tokens = unseen.GatedConvolutions(9), torch.randint(8, (1, 40))
    changed = torch.cat([tokens[:, :30], tokens[:, 30:] + 1], 1)
    differs = (model(tokens) != model(changed)).any(2)[0]
    assert differs.tolist() == [False] * 30 + [True] * 10


def test_the_steps_are_compared_with_adamws_and_muons(monkeypatch):
    def interleave(trials, rounds):
        assert all(trial() > 0 for trial in trials)
        return [[float(number)] * rounds for number in range(1, len(trials) + 1)]

    monkeypatch.setattr(muon_step.timing, "interleave", interleave)
    monkeypatch.setattr(muon_step, "_in_new_processes", lambda measure: measure())
    monkeypatch.setattr(muon_step, "STACKS", [(2, 8, 20)])
    network, (stack,) = (section.table for section in muon_step.step_sections("cpu"))
    assert [row["times AdamW's"].mean for row in network] == [1, 2, 3]
    assert (stack["SpectralFWAdaBound"], stack["a loop in float32"]) == (2, 4)


def test_the_float32_loop_that_is_timed_takes_muons_step():
    (ours,), (theirs,) = parameters((8, 20)), parameters((8, 20))
    feed(wf.Muon([ours], 1e-3, 0.1, 0.95, adjust_lr_fn=None), 1)
    theirs.grad = ours.grad
    muon_step._float32_step([theirs], [torch.zeros(8, 20)])
    torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-7)
