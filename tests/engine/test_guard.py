"""The compiled guard is on, says so when it is not, and sees all that the Python check sees."""

import pytest
import torch
from support import feed, needs_kernels, parameters
from torch import nn

import wolfling as wf
from wolfling import jit
from wolfling._compat import tensors as private

pytestmark = [needs_kernels, pytest.mark.skipif(not jit.shortcuts(), reason="It is switched off.")]
guard = pytest.importorskip("wolfling.engine.cpu.guard")


def set_data(change):
    return lambda x, state: setattr(x, "data", change(x.data))


def set_grad(change):
    return lambda x, state: setattr(x, "grad", change(x.grad))


def set_state(name, change):
    return lambda x, state: state.update({name: change(state[name])})


def transposed(x):
    return x.T.contiguous().T


HARMLESS = {
    "new memory": set_data(torch.clone),
    "new gradient": set_grad(torch.clone),
    "no gradient": set_grad(lambda grad: None),
    "new count": set_state("step", torch.clone),
}
CHANGES = {
    "strides": set_data(transposed),
    "sizes": set_data(lambda x: x[:3]),
    "dtype": set_data(torch.Tensor.double),
    "freed": lambda x, state: x.untyped_storage().resize_(8),
    "gradient's strides": set_grad(transposed),
    "lazily negated gradient": set_grad(lambda grad: torch._neg_view(grad)),
    "sparse gradient": set_grad(torch.Tensor.to_sparse),
    "gradient's type": set_grad(lambda grad: grad.as_subclass(type("Own", (torch.Tensor,), {}))),
    "state's device": set_state("exp_avg_scale", lambda x: x.to("meta")),
    "count as a number": set_state("step", float),
    "missing state": lambda x, state: state.pop("exp_avg_sq"),
    "edited codes": lambda x, state: state["exp_avg"].zero_(),
    "replaced codes": set_state("exp_avg", torch.clone),
    "metadata": set_state("block_order", lambda order: order + 1),
}


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("change", HARMLESS | CHANGES)
def test_a_change_of_form_is_seen_and_addresses_are_followed(change, is_compiled, monkeypatch):
    from wolfling.engine.cpu import addresses
    from wolfling.engine.entry import StepTensors

    if is_compiled:
        monkeypatch.setattr(addresses, "is_unchanged", lambda *args: pytest.fail("it is off"))
    else:
        monkeypatch.setattr(guard, "available", lambda: False)
    optimizer = wf.Adam(params := parameters(*[(4, 3)] * 3), state_dtype=torch.int8)
    feed(optimizer, 2)
    (HARMLESS | CHANGES)[change](params[1], optimizer.state[params[1]])

    (bucket,) = optimizer._stepper.plan.buckets.values()
    tensors = StepTensors(params, [x.grad for x in params], [optimizer.state[x] for x in params])
    assert [entry.position for entry in bucket.bind(tensors)] == [1] * (change in CHANGES)
    if change in HARMLESS:
        own = params[1], params[1].grad, optimizer.state[params[1]]["step"]
        assert {x.data_ptr() for x in own if x is not None} <= set(bucket.table.words[1])


def test_it_warns_if_torch_lays_out_its_tensors_otherwise(monkeypatch):
    for cached in (guard.available, guard._compile):  # The other tests keep their own caches.
        monkeypatch.setattr(guard, cached.__name__, cached.__wrapped__)
    monkeypatch.setattr(private, "tensor_offsets", private.tensor_offsets.__wrapped__)
    monkeypatch.setattr(nn.Parameter, "_cdata", 1)
    optimizer = wf.SGD(params := parameters((3,)), lr=1)
    expected = params[0].detach() - 1
    with pytest.warns(RuntimeWarning, match="checks each tensor in Python.*C\\+\\+ object"):
        feed(optimizer, 1, torch.ones_like)
    assert optimizer.backends() == {"fused"}
    torch.testing.assert_close(params[0].detach(), expected)
