"""Runs that commit 5410d0a saved go on as they did there."""

import pytest
import torch
from sparsity import old_runs


@pytest.mark.parametrize("run", old_runs.RUNS)
def test_a_run_goes_on_with_the_checkpoints_own_grouping_and_coverage(run):
    saved = torch.load(old_runs.FOLDER / f"{run}.pt", weights_only=True)
    model, optimizer = old_runs.build(run)
    if run != "covered-norm":
        model, optimizer = old_runs.build("by-weight" if run == "by-channel" else "by-channel")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    old_runs.train(model, optimizer, range(3, 8))
    torch.testing.assert_close(model.state_dict(), saved["later"], rtol=1e-5, atol=1e-7)
    assert run != "covered-norm" or not model[1].weight.all()


def test_a_pickled_optimizer_goes_on():
    model, optimizer = torch.load(old_runs.FOLDER / "pickled.pt", weights_only=False)
    gone = model[3].weight == 0
    old_runs.train(model, optimizer, range(8, 10))
    assert gone.any()
    assert torch.equal(model[3].weight == 0, gone)
