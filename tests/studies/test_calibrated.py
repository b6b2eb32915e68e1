"""The study of compression from data, and its two rivals."""

from dataclasses import replace

import torch

from wolfling.lab.data import Location
from wolfling.lab.tasks.images import digits
from wolfling.studies.reproduce.calibrated import rivals, teachers
from wolfling.studies.reproduce.calibrated.study import run_pretrained
from wolfling.studies.reproduce.study import Study


def test_wanda_keeps_in_each_row_the_weights_that_carry_most():
    weight, inputs = torch.tensor([[4.0, 3, -2, 1], [1, 1, 1, 9]]), torch.tensor([[1.0, 2, 4, 1]])
    assert rivals.wanda(weight, inputs, 0.5).tolist() == [[0, 3, -2, 0], [0, 0, 1, 9]]


def test_sparse_gpt_is_the_surgeons_update_over_the_later_columns(monkeypatch):
    monkeypatch.setattr(rivals, "_COLUMNS", 4)
    torch.manual_seed(0)
    weight, inputs = torch.randn(5, 12).double(), (torch.randn(50, 12) + 1).double()
    found = rivals.sparse_gpt(weight, inputs, 0.5)
    hessian = inputs.T @ inputs
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(12)
    for i in range(12):
        inverse = hessian[i:, i:].inverse()
        weight[:, i:] -= (weight[:, i] * (found[:, i] == 0) / inverse[0, 0])[:, None] * inverse[0]
    torch.testing.assert_close(found, weight)
    assert [int(block.count_nonzero()) for block in found.split(4, 1)] == [10, 10, 10]


def test_the_study_compares_every_method_at_one_size(tmp_path, monkeypatch):
    task = replace(digits(), epochs=3)
    recipe = teachers.Recipe(lambda _: task, 3e-3, extra_epochs=1, channels=0.5)
    monkeypatch.setitem(teachers.RECIPES, "digits", recipe)
    study = Study("Reproduce pretrained", 1, tmp_path)
    run_pretrained(study, Location(), ["digits"], one_shot=True, distilled=True)
    one_shot, distilled = ({row["method"]: row for row in s.table} for s in study.sections)
    dense, ours = one_shot["dense"], one_shot["70%, prune"]
    for name in ("by magnitude", "Wanda", "SparseGPT"):
        rival = one_shot[f"70%, {name}"]
        assert abs(rival["weights"].mean / dense["weights"].mean - 0.3) < 0.005
        assert ours["KL from dense"].mean < rival["KL from dense"].mean
    assert distilled["80% of blocks, distilled"]["accuracy"].mean > dense["accuracy"].mean - 3
