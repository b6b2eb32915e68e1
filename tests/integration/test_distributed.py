"""Two and three real processes, over gloo on loopback, against one."""

import os
import socket

import pytest
import torch
from integration import ranks
from support import FASTEST, feed, identical, parameters, python
from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
from torch.distributed.optim import _apply_optimizer_in_backward

import wolfling as wf

pytestmark = pytest.mark.xdist_group("distributed")  # One worker starts the processes.


def on_loopback():
    """The environment that keeps gloo off the network. Windows names its interfaces otherwise."""
    found = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    return os.environ | ({"GLOO_SOCKET_IFNAME": found[0]} if found else {})


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    """For each number of processes, what each of them saved."""
    folder, env = tmp_path_factory.mktemp("ranks"), on_loopback()
    python("from integration import ranks; ranks.main(sys.argv[1])", folder, env=env)
    return {
        world: [torch.load(folder / f"{world}-{rank}.pt") for rank in range(world)]
        for world in (2, 3)
    }


def assert_as_in_one_process(weights, name, sharded):
    # A shard counts its rounding noise from its own first entry.
    tolerance = 2e-4 if sharded and "bf16" in name else 1e-6 if "sparse" in name else 1e-9
    torch.testing.assert_close(weights, ranks.single(name, 4), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("world", "way", "name"),
    [(world, *one) for world, trainings in ranks.TRAININGS.items() for one in trainings],
)
def test_many_processes_give_the_weights_of_one(worlds, world, way, name):
    first, *others = (results[way, name] for results in worlds[world])
    if way == "fsdp" and "int8" in name:
        assert all("int8 blocks do not reshard" in error for error in (first, *others))
    elif way == "zero" and name.startswith(("clipped", "sparse")):
        assert all("needs the whole model" in error for error in (first, *others))
    else:
        assert not isinstance(first, str), first
        assert_as_in_one_process(first, name, way == "fsdp")
        identical(others, [first] * len(others))


def test_activations_are_compressed_under_ddp_and_fsdp2(worlds):
    exact = ranks.compressing(lambda model: model)
    for results in worlds[2] + worlds[3]:
        for gradient in results["compressed"]:
            assert 1e-5 < (gradient - exact).norm() / exact.norm() < 1e-2


def test_shards_hold_the_average_inside_averaged_and_only_there(worlds):
    expected = ranks.averaging(ranks.train, ranks.network())
    for results in worlds[2] + worlds[3]:
        torch.testing.assert_close(results["averaged"], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ranks.RESUMED)
def test_a_checkpoint_of_two_processes_resumes_on_three(worlds, name):
    assert_as_in_one_process(worlds[3][0]["resumed", name], name, sharded=True)


def test_many_processes_remove_the_channels_that_one_does(worlds):
    expected = ranks.removing(ranks.train)
    assert (expected == 0).sum() == 4 * (5 + 2)
    for results in worlds[2] + worlds[3]:
        torch.testing.assert_close(results["channels"], [expected] * 2, rtol=0, atol=1e-9)


@pytest.mark.parametrize("options", [{"constraint": wf.Box()}, {"max_grad_norm": 1.0}])
def test_what_needs_unsharded_tensors_is_refused_on_what_fsdp1_has_flattened(options):
    (flat,) = parameters((12,))
    _set_fsdp_flattened(flat)  # FSDP1 itself needs an accelerator.
    with pytest.raises(RuntimeError, match="use fully_shard"):
        feed(wf.Adam([flat], **options), 1)
    identical(flat, *parameters((12,)))


def test_clipping_is_refused_where_torch_builds_an_optimizer_for_each_tensor():
    with pytest.raises(ValueError, match="needs all the gradients at once"):
        _apply_optimizer_in_backward(wf.Adam, parameters(), {"max_grad_norm": 1.0})


def test_shards_are_fused_diagnosed_as_one_and_refused_together(worlds):
    model = ranks.network()
    optimizer = wf.SGD(model.parameters(), constraint=wf.L2Ball(), **ranks.SMOOTH)
    ranks.train(model, optimizer, range(2))
    expected = [pytest.approx(vars(one)) for one in wf.diagnose(optimizer)]
    for results in worlds[2] + worlds[3]:
        assert results["inspected"]["backends"] == [FASTEST]
        assert results["inspected"]["diagnoses"] == expected
        assert "its gradient holds NaN" in results["inspected"]["nan"]
        assert "before the processes have averaged" in results["early"]
