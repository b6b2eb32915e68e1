"""Muon against torch's, against a float64 transcription, and on whole models."""

import copy
import math

import pytest
import torch
from support import feed, identical, noise, parameters, snapshot
from torch import nn
from torch.nn.utils import parametrizations

import wolfling as wf
from wolfling.lab import models

backends = pytest.mark.parametrize("backend", ["auto", "torch"])
TORCHS = {"lr": 0.01, "weight_decay": 0.1, "momentum": 0.95, "adjust_lr_fn": None}


def transcription(x, grads, lr, weight_decay, momentum, adjust_lr_fn):
    x, m = x.double(), 0
    for g in grads:
        m = momentum * m + (1 - momentum) * g.double()
        u = ((1 - momentum) * g.double() + momentum * m).flatten(1)
        u = u / max(u.norm(), 1e-7)
        for _ in range(5):
            r = u @ u.T
            u = 3.4445 * u + (-4.7750 * r + 2.0315 * r @ r) @ u
        rows, columns = u.shape
        gain = 0.2 * math.sqrt(max(u.shape)) if adjust_lr_fn else math.sqrt(max(1, rows / columns))
        x = x - lr * (gain * u.view(x.shape) + weight_decay * x)
    return x


def stepped(cls, x, grads, **options):
    param = nn.Parameter(x.clone())
    optimizer = cls([param], **options)
    for param.grad in grads:
        optimizer.step()
    return param.detach()


def relative_error(result, expected, start):
    return float((result - expected).norm() / (expected - start).norm())


@backends
@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (6, 4, 3, 3), (1, 9), (70, 72)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
def test_it_follows_its_formula(shape, dtype, tolerance, backend):
    x, *grads = (noise(shape, seed, dtype) for seed in range(6))
    expected = transcription(x, grads, 0.02, 0.05, 0.85, "match_rms_adamw")
    assert relative_error(stepped(wf.Muon, x, grads, backend=backend), expected, x) < tolerance


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"adjust_lr_fn": "match_rms_adamw", "nesterov": False},
        {"adjust_lr_fn": "original", "ns_steps": 3, "ns_coefficients": (2, -1.5, 0.5), "eps": 9},
    ],
)
def test_it_takes_torchs_steps_to_bfloat16s_rounding(shape, change):
    x, *grads = (noise(shape, seed) for seed in range(6))
    ours, theirs = (stepped(c, x, grads, **TORCHS | change) for c in (wf.Muon, torch.optim.Muon))
    assert relative_error(ours, theirs, x) < 0.02


@pytest.mark.parametrize("shape", [(16, 64), (24, 24)])
@pytest.mark.parametrize("kind", ["zero", "rank one", "ill-conditioned"])
def test_on_hard_gradients_it_is_no_further_from_float64_than_torchs(shape, kind):
    x, rank = noise(shape, 0), shape[0]
    spectrum = {"zero": torch.zeros(rank), "rank one": torch.eye(rank)[0]}
    values = spectrum.get(kind, torch.logspace(0, -6, rank))
    grads = [(noise((rank, rank), 1) * values) @ noise(shape, 2)] * 3
    exact = transcription(x, grads, **TORCHS)
    ours, theirs = (stepped(cls, x, grads, **TORCHS) for cls in (wf.Muon, torch.optim.Muon))
    assert (ours - exact).abs().max() <= max((theirs - exact).abs().max(), 5e-7)


def test_it_continues_torchs_checkpoint():
    theirs = torch.optim.Muon(params := parameters((12, 40)), **TORCHS)
    feed(theirs, 4)
    ours = wf.Muon(copies := copy.deepcopy(params))
    ours.load_state_dict(theirs.state_dict())
    start = copies[0].detach().clone()
    assert relative_error(*feed(ours, range(4, 8)), *feed(theirs, range(4, 8)), start) < 0.02


@backends
@pytest.mark.parametrize(("shape", "use_muon"), [((37,), True), ((), True), ((5, 6), False)])
def test_vectors_and_marked_groups_take_adamws_step(shape, use_muon, backend):
    ours = wf.Muon([{"params": parameters(shape), "use_muon": use_muon}], backend=backend)
    theirs = torch.optim.AdamW(parameters(shape), 0.02, (0.85, 0.99), 1e-7, 0.05)
    torch.testing.assert_close(feed(ours, 5), feed(theirs, 5))


@backends
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_is_refused_by_name(bad, backend):
    model = models.mlp(4, 8, 8, 2)
    feed(optimizer := wf.Muon(model, backend=backend), 2)
    before = snapshot(optimizer)
    model[3].weight.grad[1, 2] = bad
    with pytest.raises(RuntimeError, match=r"3\.weight: its gradient holds NaN"):
        optimizer.step()
    identical(snapshot(optimizer), before)


@backends
def test_empty_matrices_are_passed_over(backend):
    alone = feed(wf.Muon([parameters((3, 5))[0]], backend=backend), 2)
    together = feed(wf.Muon(parameters((3, 5), (0, 4), (4, 0)), backend=backend), 2)
    identical(together[0], alone[0])


def test_clipping_sparsity_and_a_smaller_state_than_adamws():
    model = models.mlp(20, 100, 100, 2)
    optimizer = wf.Muon(model, max_grad_norm=1, sparsity=wf.Sparsity(0.9, 6))
    feed(optimizer, 6)
    weights = torch.cat([model[1].weight.flatten(), model[3].weight.flatten()])
    assert weights.count_nonzero() == 1200
    feed(muon := wf.Muon(model), 1)
    feed(adamw := wf.AdamW(model.parameters()), 1)
    assert wf.state_bytes(muon) < 0.55 * wf.state_bytes(adamw)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("momentum", 1),
        ("ns_steps", 0),
        ("ns_steps", 2.5),
        ("ns_coefficients", (1, 2)),
        ("ns_coefficients", (1, 2, math.nan)),
        ("adjust_lr_fn", "rms"),
        ("block_rows", 0),
        ("eps", -1),
    ],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(ValueError, match=f"{option} must be"):
        wf.Muon(parameters(), **{option: value})


def split(model):
    """The names of the whole matrices and of the blocked ones. AdamW must have all the rest."""
    names = {param: name for name, param in model.named_parameters()}
    groups = wf.muon_groups(model)
    assert sorted(names[p] for group in groups for p in group["params"]) == sorted(names.values())
    found = [
        (names[p], "block_rows" in g)
        for g in groups
        if g.get("use_muon", True)
        for p in g["params"]
    ]
    return [[name for name, is_blocked in found if is_blocked == kind] for kind in (False, True)]


def test_convolutions_are_whole_and_large_dense_layers_are_cut_into_blocks():
    assert split(models.lenet5()) == [["0.weight", "3.weight"], ["7.weight", "9.weight"]]


def test_a_transformers_matrices_are_whole_and_its_tables_and_head_are_left_out():
    whole, blocked = split(models.CharacterTransformer(50, layers=1))
    assert whole == [f"blocks.0.{name}.weight" for name in ("qkv", "output", "mlp.1", "mlp.3")]
    assert not blocked


def test_an_embedding_is_recognised_if_it_is_tied_or_a_bare_parameter():
    tied = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9), nn.Linear(9, 9))
    tied[2].weight = tied[0].weight
    assert split(tied)[0] == ["1.weight"]
    lstm = models.LanguageModel(1, vocabulary=9, width=4)
    assert split(lstm)[0] == ["layers.0.weight_ih_l0", "layers.0.weight_hh_l0"]


def test_a_weight_norm_keeps_its_gains_and_a_layer_norm_its_table():
    normed = parametrizations.weight_norm(nn.Conv1d(3, 4, 2))
    model = nn.Sequential(normed, nn.LayerNorm((4, 5)), nn.Linear(5, 2), nn.LayerNorm((4, 2)))
    assert split(model)[0] == ["0.parametrizations.weight.original1"]


def test_a_single_output_is_the_output_layer():
    assert split(models.mlp(4, 8, 8, 1))[0] == ["1.weight", "3.weight"]


def test_a_lone_layer_is_not_taken_for_an_output_layer():
    assert split(nn.Linear(4, 3))[0] == ["weight"]


def test_what_cannot_be_split_is_refused():
    with pytest.raises(ValueError, match="call it on a batch first"):
        wf.Muon(nn.LazyLinear(3))
    with pytest.raises(TypeError, match="needs a model"):
        wf.muon_groups(parameters())
