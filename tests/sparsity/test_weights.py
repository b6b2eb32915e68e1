"""`Sparsity` holds its level exactly, whatever the optimizer, tensors and loop."""

import copy
import math

import pytest
import torch
from support import (
    ELEMENTWISE,
    feed,
    identical,
    needs_kernels,
    noise,
    parameters,
    params_of,
    snapshot,
)
from torch import nn
from zoo import build as build_model
from zoo import every_model, run

import wolfling as wf

SHAPES = (60, 50), (7,), (20, 8, 3, 3), (5, 5)
COVERED = 60 * 50 + 20 * 72


def kept(weights):
    return [int(x.count_nonzero()) for x in weights if x.ndim > 1 and x.numel() > 1024]


@pytest.mark.parametrize("build", [one for one in ELEMENTWISE[::4] if "printed" not in one.id])
def test_the_level_is_exact_from_the_middle_and_resumes_bit_for_bit(build):
    optimizer = build(parameters(*SHAPES), sparsity=wf.Sparsity(0.9, 8), ema=0.9)
    counts = [sum(kept(feed(optimizer, [step]))) for step in range(2)]
    resumed = build.func(copy.deepcopy(params_of(optimizer)), backend=build.keywords["backend"])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    counts += [sum(kept(feed(optimizer, [step]))) for step in range(2, 6)]
    assert COVERED > counts[0] > counts[1] > counts[2] > counts[3]
    assert counts[3:] == [444] * 3
    feed(resumed, range(2, 6))
    identical(snapshot(resumed), snapshot(optimizer))
    with optimizer.averaged(model := nn.ParameterList(params_of(optimizer))):
        assert sum(kept(model)) == 444


def test_every_back_end_keeps_the_same_weights():
    def train(backend):
        params = parameters(*SHAPES, (300, 300), dtype=torch.float64)
        return feed(wf.AdamW(params, 0.01, sparsity=wf.Sparsity(0.8, 6), backend=backend), 5)

    for backend in ("auto", "torch"):
        torch.testing.assert_close(train(backend), train("eager"), rtol=0, atol=1e-6)


def test_any_thread_count_and_layout_give_the_same_weights():
    def train(threads, arrange):
        torch.set_num_threads(threads)
        params = [nn.Parameter(arrange(x.detach())) for x in parameters((300, 200), (70, 90))]
        return feed(wf.Adam(params, sparsity=wf.Sparsity(0.9, 4)), 4, arrange)

    identical(train(3, torch.clone), train(1, torch.clone))
    torch.testing.assert_close(train(1, lambda x: x.T.contiguous().T), train(1, torch.clone))


@every_model
def test_it_trains_every_model_of_the_zoo(name):
    model, example = build_model(name)
    if name == "lora":
        model.requires_grad_()
    sparsity = wf.Sparsity(0.8, 2, min_size=64, exclude="*lora*" if name == "lora" else ())
    optimizer = wf.AdamW(model.parameters(), sparsity=sparsity)
    frozen = {p: p.detach().clone() for p in model.parameters() if not p.requires_grad}
    for _ in range(2):
        optimizer.zero_grad()
        sum(output.square().mean() for output in run(model, example)).backward()
        optimizer.step()
    trained = [p for key, p in model.named_parameters() if p.requires_grad and "lora" not in key]
    covered = [p for p in trained if p.ndim > 1 and p.numel() > 64]
    total = sum(p.numel() for p in covered)
    assert sum(int((p == 0).sum()) for p in covered) == round(0.8 * total)
    assert all(p.any() for p in covered)
    assert all(torch.equal(*pair) for pair in frozen.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [torch.ones, torch.zeros])
def test_ties_are_broken_by_index(start, dtype, backend):
    x = nn.Parameter(start(100, 50, dtype=dtype))
    optimizer = wf.Adam([x], lr=0.01, sparsity=wf.Sparsity(0.7, 0), backend=backend)
    feed(optimizer, 1, torch.ones_like)
    assert x.flatten().nonzero().flatten().tolist() == list(range(1500))


def test_each_tensor_keeps_an_entry_and_the_level_stays_exact(backend):
    params = parameters((40, 40), (100, 100), (40, 40))
    params[0].data[0, :12] = params[2].data[0, :12] = 100
    optimizer = wf.SGD(params, sparsity=wf.Sparsity(1 - 10 / 13200, 0), backend=backend)
    for step in range(3):
        counts = kept(feed(optimizer, [step]))
        assert sum(counts) == 10
        assert min(counts) >= 1


def test_a_model_that_is_sparser_than_the_level_keeps_its_zeros(backend):
    (x,) = parameters((100, 100))
    x.data[10:] = 0
    feed(wf.Adam([x], sparsity=wf.Sparsity(0.5, 0), backend=backend), 2, torch.zeros_like)
    assert x[:10].all()
    assert not x[10:].any()


def test_groups_share_a_budget_unless_it_is_uniform_or_none():
    def train(**options):
        sparse, dense = {"sparsity": wf.Sparsity(0.9, 2, **options)}, {"sparsity": None}
        groups = [{"params": parameters(shape)} for shape in ((200, 90), (40, 30), (50, 50))]
        return kept(feed(wf.Adam([groups[0], groups[1] | sparse, groups[2] | dense], **sparse), 2))

    large, small, dense = train()
    assert (large + small, dense) == (1920, 2500)
    assert small > 120
    assert train(uniform=True) == [1800, 120, 2500]


@pytest.mark.parametrize("exclude", ["0", "0.*", nn.Embedding, "layer", "weight"])
def test_exclude_takes_what_prune_takes(exclude):
    model = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 40))
    exclude = {"layer": model[0], "weight": [model[0].weight]}.get(exclude, exclude)
    optimizer = wf.SGD(model.parameters(), sparsity=wf.Sparsity(0.5, 0, exclude=exclude))
    assert kept(feed(optimizer, 1)) == [2000, 800]
    assert [(one.sparsity, one.level) for one in wf.diagnose(optimizer)] == [(0.5, 0.5)]


def test_a_tensor_without_a_gradient_is_in_the_budget_and_its_rule_waits(backend):
    params = parameters((60, 50), (40, 40))
    optimizer = wf.Adam(params, sparsity=wf.Sparsity(0.5, 2), backend=backend)
    params[0].grad = noise((60, 50), 0)
    optimizer.step()
    assert sum(kept(params)) == 2300
    assert kept(params)[1] < 1600
    assert optimizer.state[params[1]]["step"] == 0


def test_at_a_rate_of_zero_nothing_moves_and_the_ramp_waits(backend):
    groups = [{"params": parameters((60, 50))}, {"params": parameters((40, 40))}]
    optimizer = wf.Adam(groups, sparsity=wf.Sparsity(0.5, 4), backend=backend)
    before = copy.deepcopy(feed(optimizer, 1))
    for group in groups:
        group["lr"] = 0.0
    identical(feed(optimizer, 3), before)
    assert wf.diagnose(optimizer)[0].level < 0.5
    groups[0]["lr"] = 1e-3
    identical(feed(optimizer, 1)[1], before[1])
    assert sum(kept(params_of(optimizer))) == 2300


def test_a_small_edit_of_the_weights_is_followed():
    (x,) = parameters((60, 50))
    optimizer = wf.SGD([x], sparsity=wf.Sparsity(0.9, 0))
    feed(optimizer, 1)
    place = tuple((x == 0).nonzero()[0])
    x.data[place] = 5
    assert feed(optimizer, 1)[0][place].item() == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize("library", [wf, torch.optim])
def test_a_dense_checkpoint_starts_the_ramp(library):
    dense = library.AdamW(parameters((60, 50)))
    feed(dense, 5)
    optimizer = wf.AdamW(params_of(dense), sparsity=wf.Sparsity(0.5, 6))
    optimizer.load_state_dict(dense.state_dict())
    assert kept(feed(optimizer, 1))[0] > 1500
    assert kept(feed(optimizer, 2)) == [1500]
    assert optimizer.state[params_of(dense)[0]]["step"] == 8


@pytest.mark.parametrize(
    ("message", "make"),
    [
        (r"level .* \[0, 1\)", lambda: {"sparsity": wf.Sparsity(95, 10)}),
        ("total_steps must be an integer", lambda: {"sparsity": wf.Sparsity(0.5, -1)}),
        ("total_steps must be an integer", lambda: {"sparsity": wf.Sparsity(0.5, 7.5)}),
        ("covers nothing", lambda: {"sparsity": wf.Sparsity(0.5, 9, min_size=9999)}),
        ("matches no parameter", lambda: {"sparsity": wf.Sparsity(0.5, 9, exclude="head")}),
        ("one or the other", lambda: {"sparsity": wf.Sparsity(0.5, 9), "constraint": wf.Box()}),
        (r"like wf\.Sparsity", lambda: {"sparsity": 0.9}),
    ],
)
def test_what_cannot_work_is_refused_at_once(message, make):
    with pytest.raises(ValueError, match=message):
        wf.Adam(parameters(*SHAPES), **make())


def test_a_bad_gradient_is_refused_before_anything_changes(backend):
    optimizer = wf.Adam(
        params := parameters(*SHAPES), sparsity=wf.Sparsity(0.5, 9), backend=backend
    )
    feed(optimizer, 2)
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    params[1].grad[0] = math.inf
    with pytest.raises(RuntimeError, match=r"parameter 1 .* NaN.* Sparsity"):
        optimizer.step()
    identical(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


@needs_kernels
def test_it_adds_one_buffer_a_weight_and_no_temporary():
    optimizer = wf.Adam(parameters((600, 600)), sparsity=wf.Sparsity(0.9, 2))
    feed(optimizer, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000
    assert wf.state_bytes(optimizer) / 600**2 == pytest.approx(12, abs=0.01)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_a_weight_under_weight_norm_stays_dense_and_finite(wrap):
    model = nn.Sequential(wrap(nn.Linear(32, 64)), nn.ReLU(), nn.Linear(64, 50))
    optimizer = wf.AdamW(model.parameters(), lr=0.01, sparsity=wf.Sparsity(0.98, 10))
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(8, 32)).square().mean().backward()
        optimizer.step()
    assert model[0].weight.abs().min() > 0
    assert model[2].weight.count_nonzero() == 64
