"""Training a sparse copy, against the ordinary model under its masks."""

import copy
import io
from functools import partial

import pytest
import torch
import zoo
from pruned import assert_same_outputs, converted, sparse_names, thinned
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import wolfling as wf
from wolfling.layers import candidates
from wolfling.studies.bench import inference_training


def loss_of(model, example):
    return sum((output - 0.3).square().mean() for output in zoo.run(model, example))


def train(model, example, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, example).backward()
        optimizer.step()
    return model


def masked(model):
    for weight in model.parameters():
        if weight.dim() > 1 and weight.requires_grad:
            weight.register_hook(lambda gradient, mask=weight != 0: gradient * mask)
    return model


def without_dropout(model):
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        elif isinstance(layer, nn.MultiheadAttention):
            layer.dropout = 0.0
    return model


@zoo.every_model
def test_the_copy_learns_what_the_masked_model_does(name):
    model, example = zoo.build(name)
    fast = converted(without_dropout(model), example, density=0.4)
    before = copy.deepcopy(model.state_dict())
    for version in (fast.train(), masked(model).train()):
        train(version, example, torch.optim.SGD(version.parameters(), 0.02, 0.9), steps=2)
    found = wf.to_dense(fast).state_dict()
    torch.testing.assert_close(found, model.state_dict(), atol=2e-4, rtol=1e-3)
    assert any((found[key] - before[key]).abs().max() > 2e-3 for key in found)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (nn.Linear(5, 4), torch.randn(2, 2, 1, 2, 5)),
        lambda: (nn.Conv1d(2, 3, 3, 2, 1, padding_mode="circular"), torch.randn(2, 2, 6)),
        lambda: (nn.Conv2d(4, 2, 2, (1, 2), 1, groups=2), torch.randn(1, 4, 3, 4)),
    ],
)
def test_gradcheck_on_the_kernels(make):
    """A layer is linear in each argument, so a large step is exact, and float32 will do."""
    dense, x = make()
    sparse = converted(dense, x, density=0.5)

    def run(x, values, bias):
        return torch.func.functional_call(sparse, {"values": values, "bias": bias}, x).mul_(2)

    inputs = x.requires_grad_(), sparse.values, sparse.bias
    with pytest.warns(UserWarning, match="double precision"):
        assert torch.autograd.gradcheck(run, inputs, eps=1, atol=1e-4)
    with pytest.warns(UserWarning, match="double precision"):
        assert torch.autograd.gradgradcheck(run, inputs, eps=1, atol=1e-4)


@pytest.mark.parametrize("min_sparsity", [0.5, 1])
@pytest.mark.parametrize(
    "build",
    [
        lambda model: torch.optim.AdamW(model.parameters(), 0.01),
        lambda model: torch.optim.Muon([p for p in model.parameters() if p.dim() == 2], 0.01),
        lambda model: wf.AdamW(model, 0.01, state_dtype=torch.int8),
        lambda model: wf.Muon(model, 0.01),
        lambda model: wf.FWAdaBound(model),
    ],
)
def test_every_pruned_tensor_keeps_its_zeros(build, min_sparsity):
    model, example = zoo.build("lstm")
    fast = wf.to_sparse(thinned(model), example, min_sparsity=min_sparsity)
    torch.save(copy.deepcopy(fast), file := io.BytesIO())
    for version in (fast, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        dense = wf.to_dense(train(version.train(), example, build(version)))
        for new, old in zip(dense.parameters(), model.parameters(), strict=True):
            assert torch.equal(new == 0, old == 0)
        assert not torch.equal(dense.lstm.weight_hh_l0, model.lstm.weight_hh_l0)


def test_a_pruned_bias_and_the_average_of_the_weights_keep_their_zeros():
    model, example = zoo.build("lstm")
    prune.l1_unstructured(model.hidden, "bias", 0.5)
    fast = converted(model, example)
    optimizer = wf.Muon(fast, 0.01, ema=0.5)
    with optimizer.averaged(train(fast, example, optimizer)):
        assert torch.equal(fast.lstm.weight_hh_l0 == 0, model.lstm.weight_hh_l0 == 0)
        assert torch.equal(fast.hidden.bias == 0, model.hidden.bias == 0)


def test_the_zeros_of_a_loaded_state_are_kept_and_to_dense_frees_them():
    (model, example), (fresh, _) = zoo.build("lstm"), zoo.build("lstm", seed=1)
    fast = wf.to_sparse(fresh, example, min_sparsity=1)
    fast.load_state_dict(converted(model, example).state_dict())
    for version, is_kept in ((fast, True), (wf.to_dense(fast), False)):
        train(version, example, torch.optim.Adam(version.parameters()), steps=1)
        assert torch.equal(version.lstm.weight_ih_l0 == 0, model.lstm.weight_ih_l0 == 0) == is_kept


def test_a_weight_that_is_all_zeros_is_free_to_learn():
    model, x = thinned(zoo.LoRA(8, 8, rank=4), 0.5), torch.randn(5, 8)
    nn.init.zeros_(model.lora_B.weight)
    fast = wf.to_sparse(model, x, min_sparsity=0.1)
    train(fast, x, torch.optim.Adam(fast.parameters()))
    assert fast.lora_B.weight.all()
    assert not fast.base.values.requires_grad


def test_an_optimizer_that_was_made_before_loading_resumes():
    (model, example), (fresh, _) = zoo.build("tied"), zoo.build("tied", seed=1)
    source, target = converted(model, example), wf.to_sparse(fresh, example, min_sparsity=1)
    first, second = (torch.optim.Adam(version.parameters()) for version in (source, target))
    old_graph = loss_of(target, example)
    train(source, example, first)
    target.load_state_dict(source.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_same_outputs(train(source, example, first), train(target, example, second), example)
    del old_graph


def test_a_large_table_trains_in_proportion_to_its_nonzeros(monkeypatch):
    monkeypatch.setattr(candidates, "_LARGE_TABLE", 1000)
    model = nn.Sequential(nn.Embedding(60, 50, padding_idx=3), nn.Linear(50, 40))
    nn.init.normal_(model[0].weight)
    fast = converted(model, tokens := torch.randint(9, (4, 7)), density=0.1)
    optimizer = torch.optim.Adam(fast.parameters())
    train(fast, tokens, optimizer)
    assert sum(state["exp_avg"].numel() for state in optimizer.state.values()) < 0.13 * 5000
    train(masked(model), tokens, torch.optim.Adam(model.parameters()))
    torch.testing.assert_close(wf.to_dense(fast).state_dict(), model.state_dict())
    for outside in (-1, 60):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            fast(torch.tensor([outside]))


def test_attention_drops_out_as_torchs_does():
    dense, x = nn.MultiheadAttention(8, 2, dropout=0.5), torch.randn(4, 3, 8)
    fast = converted(dense, (x, x, x), density=0.5)
    for need_weights in (False, True):
        outputs = []
        for version in (fast, dense):
            torch.manual_seed(0)
            outputs.append(version.train()(x, x, x, need_weights=need_weights))
        torch.testing.assert_close(*outputs)


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float()


@pytest.mark.parametrize(
    ("run", "tolerance"),
    [
        (lambda model, x: checkpoint(model, x, use_reentrant=False), 0),
        (lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x), 1e-5),
        (under_autocast, 0.1),
    ],
)
def test_gradients_under_torchs_wrappers(run, tolerance):
    model, x = (
        nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Linear(3, 2)),
        torch.randn(3, 7, 7),
    )
    fast = converted(model, x, density=0.5)
    assert len(sparse_names(fast)) == 2
    inputs = x.requires_grad_(), *fast.parameters()
    found, expected = (torch.autograd.grad(y.sum(), inputs) for y in (run(fast, x), fast(x)))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="This torch has no gloo.")
def test_distributed_data_parallel_takes_the_copy(tmp_path):
    model, example = zoo.build("lstm")
    fast = converted(model, example)
    alone, store = copy.deepcopy(fast), torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        for version in (nn.parallel.DistributedDataParallel(fast), alone):
            train(version, example, torch.optim.Adam(version.parameters()))
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(fast.state_dict(), alone.state_dict())


def test_the_bench_weighs_what_training_holds(monkeypatch):
    monkeypatch.setattr(wf, "to_sparse", partial(wf.to_sparse, min_sparsity=0.5))
    _, (dense, sparse, *_) = inference_training.compare_training(
        lambda: (nn.Linear(200, 200, bias=False), torch.randn(4, 200)), rounds=2
    )
    heading = "weights, gradients and state, MB"
    assert dense[heading] == pytest.approx(16 * 200**2 / 1e6, rel=0.01)
    assert sparse[heading] == pytest.approx(20 * 0.1 * 200**2 / 1e6, rel=0.05)
