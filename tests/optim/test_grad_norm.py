"""`grad_norm` where there is nothing to clip, and through Lightning's wrapper."""

import pytest
import torch
from support import feed, identical, parameters, snapshot

import wolfling as wf


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_step_without_gradients_has_a_norm_of_zero_and_changes_nothing(steps_before, backend):
    optimizer = wf.AdamW(parameters(), max_grad_norm=1.0, backend=backend)
    feed(optimizer, steps_before)
    before = snapshot(optimizer)
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.grad_norm == 0
    identical(snapshot(optimizer), before)


def test_lightnings_wrapper_shows_the_norm():
    from lightning.pytorch.core.optimizer import LightningOptimizer

    wrapper = LightningOptimizer(optimizer := wf.SGD(params := parameters(), max_grad_norm=1.0))
    assert wrapper.grad_norm is None
    feed(optimizer, 1)
    expected = torch.nn.utils.get_total_norm([param.grad for param in params])
    assert wrapper.grad_norm == pytest.approx(float(expected))
