"""Checkpoints: they resume bit for bit, or are refused whole."""

import copy
import io
import pickle
from functools import partial
from pathlib import Path

import adabound
import pytest
import torch
from support import (
    OPTIMIZERS,
    SOME_ELEMENTWISE,
    SOME_ON_SETS,
    every_build,
    feed,
    identical,
    move_error,
    parameters,
    params_of,
    python,
    snapshot,
    some_builds,
)
from torch import nn

import wolfling as wf

STORED = Path(__file__).with_name("checkpoints")


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def copies(optimizer):
    return [nn.Parameter(param.detach().clone()) for param in params_of(optimizer)]


@every_build
def test_a_checkpoint_brings_back_options_sets_and_bytes(build):
    original = build(parameters())
    feed(original, 4)
    resumed = build.func(copies(original), lr=0.5, backend=build.keywords["backend"])
    resumed.load_state_dict(through_a_file(original.state_dict()))
    identical(snapshot(resumed), snapshot(original))
    identical(feed(resumed, range(4, 8)), feed(original, range(4, 8)))


def test_checkpoints_resume_in_a_new_process(tmp_path):
    builds = [one.values[0] for one in (SOME_ELEMENTWISE + SOME_ON_SETS)[::2]]
    saved, expected = [], []
    for build in builds:
        optimizer = build(parameters())
        saved.append(copy.deepcopy((feed(optimizer, 4), optimizer.state_dict())))
        expected.append(feed(optimizer, range(4, 8)))
    torch.save(saved, tmp_path / "saved.pt")
    code = """
import torch, support, wolfling as wf
results = []
for weights, state in torch.load("saved.pt", weights_only=True):
    group = state["param_groups"][0]
    params = map(torch.nn.Parameter, weights)
    optimizer = getattr(wf, group["optimizer"])(params, lr=0.5, backend=group["backend"])
    optimizer.load_state_dict(state)
    results.append(support.feed(optimizer, range(4, 8)))
torch.save(results, "results.pt")
"""
    python(code, cwd=tmp_path)
    identical(torch.load(tmp_path / "results.pt"), expected)


@some_builds
def test_copies_and_round_trips_are_independent(build):
    original = build(parameters())
    original.load_state_dict(original.state_dict())
    feed(original, 2)
    loaded = build(copies(original))
    loaded.load_state_dict(original.state_dict())
    expected = feed(build(parameters()), 4)
    for optimizer in (
        copy.deepcopy(original),
        pickle.loads(pickle.dumps(original)),
        loaded,
        original,
    ):
        identical(feed(optimizer, [2, 3]), expected)
        optimizer.add_param_group({"params": parameters()})


FOREIGN = {
    "SGD": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    "Adagrad": (torch.optim.Adagrad, {}),
    "Adadelta": (torch.optim.Adadelta, {}),
    "RMSprop": (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
    "Adam": (torch.optim.Adam, {"amsgrad": True, "fused": True}),
    "AdamW": (torch.optim.AdamW, {}),
    "NAdam": (torch.optim.NAdam, {}),
    "AdaBound": (adabound.AdaBound, {}),
}


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize("name", FOREIGN)
def test_the_counterparts_checkpoint_loads_and_no_other(name, backend):
    cls, options = FOREIGN[name]
    theirs = cls(parameters(), **options)
    feed(theirs, 4)
    for other in OPTIMIZERS.keys() - {name, f"GS{name}"}:
        with pytest.raises(ValueError, match="comes from another optimizer"):
            OPTIMIZERS[other](parameters()).load_state_dict(theirs.state_dict())
    ours = getattr(wf, name)(copies(theirs), backend=backend)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(feed(ours, range(4, 8)), feed(theirs, range(4, 8)))


def test_torchs_checkpoint_goes_on_with_small_state_and_a_set():
    theirs = torch.optim.Adam(parameters())
    feed(theirs, 20)
    ours = wf.Adam(copies(theirs), state_dtype=torch.int8, constraint=wf.L2Ball())
    ours.load_state_dict(theirs.state_dict())
    start = copies(theirs)
    assert move_error(feed(ours, [20]), feed(theirs, [20]), start) < 0.25  # The set's own part.
    assert ours.state[params_of(ours)[0]]["exp_avg"].dtype == torch.int8


def damaged(change, cls=wf.Adam, shapes=()):
    optimizer = cls(parameters(*shapes), lr=0.5, state_dtype=torch.int8)
    feed(optimizer, 1)
    saved = optimizer.state_dict()
    change(saved)
    return saved


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("does not fit parameter 1", lambda: damaged(len, shapes=[(6, 4, 5, 3), (38,)])),
        ("has 1 parameters", lambda: damaged(len, shapes=[(3,)])),
        ("comes from AdamW", lambda: damaged(len, wf.AdamW)),
        ("2 parameter groups", lambda: damaged(lambda s: s["param_groups"].append({}))),
        ("format 3.*upgrade", lambda: damaged(lambda s: s["param_groups"][0].update(format=3))),
        ("lr must", lambda: damaged(lambda s: s["param_groups"][0].update(lr=-1))),
        ("lacks 'exp_avg_sq'", lambda: damaged(lambda s: s["state"][1].pop("exp_avg_sq"))),
        ("lacks 'step'", lambda: damaged(lambda s: s["state"][1].pop("step"))),
        ("not a count", lambda: damaged(lambda s: s["state"][1].update(step=-1))),
        ("is a str", lambda: damaged(lambda s: s["state"][1].update(step="9"))),
        ("is a list", lambda: damaged(lambda s: s["state"][1].update(exp_avg=[0.0] * 37))),
        ("not a dictionary", lambda: damaged(lambda s: s["state"].update({1: 5}))),
        ("not list its param", lambda: damaged(lambda s: s["param_groups"][0].pop("params"))),
        ("not an optimizer's", lambda: nn.Linear(1, 1).state_dict()),
        ("block scales", lambda: damaged(lambda s: s["state"][1].pop("exp_avg_scale"))),
        (
            "no set is registered as 'Blob'",
            lambda: damaged(lambda s: s["param_groups"][0].update(constraint='{"set": "Blob"}')),
        ),
    ],
)
def test_a_wrong_checkpoint_changes_nothing(message, make):
    optimizer = wf.Adam(parameters())
    feed(optimizer, 2)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make())
    identical(feed(optimizer, [2]), feed(wf.Adam(parameters()), 3))


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_format_1_loads_and_continues(state_dtype, backend):
    """Each file holds optimizers after 4 steps of `feed`, and their weights after 2 more."""
    stored = torch.load(STORED / f"format-1-{state_dtype}.pt", weights_only=True)
    for name, run in stored.items():
        optimizer = getattr(wf, name)(map(nn.Parameter, run["weights"]), backend=backend)
        optimizer.load_state_dict(run["optimizer"])
        assert optimizer.param_groups[0]["state_dtype"] == state_dtype
        for grads in run["gradients"]:
            for param, grad in zip(params_of(optimizer), grads, strict=True):
                param.grad = grad
            optimizer.step()
        torch.testing.assert_close(params_of(optimizer), run["continued"], rtol=0, atol=2e-5)


def test_format_1_continues_in_every_kind_of_set(backend):
    """The file holds optimizers after 4 steps, and their weights after its 2 more."""
    stored = torch.load(STORED / "format-1-sets.pt", weights_only=True)
    gradients = stored.pop("gradients")
    for name, run in list(stored.items())[backend == "auto" :: 1 + 2 * (backend == "auto")]:
        cls = getattr(wf, name.split()[0])
        optimizer = cls(map(nn.Parameter, run["weights"]), backend=backend, constraint=wf.Box())
        optimizer.load_state_dict(run["optimizer"])
        for grads in gradients:
            for param, grad in zip(params_of(optimizer), grads, strict=True):
                param.grad = grad
            optimizer.step()
        # That ball's oracle is approximate, and no longer the same approximation.
        tolerance = 1e-2 if "SpectralBall" in name else 2e-5
        close = partial(torch.testing.assert_close, msg=name, rtol=0, atol=tolerance)
        close(params_of(optimizer), run["continued"])


def test_format_2_goes_on_with_its_average(backend):
    """The file holds optimizers after 4 steps, and their weights and average after its 2 more."""
    stored = torch.load(STORED / "format-2-ema.pt", weights_only=True)
    gradients = stored.pop("gradients")
    for name, run in stored.items():
        model = nn.ParameterList(run["weights"])
        optimizer = getattr(wf, name.split()[0])(model.parameters(), backend=backend)
        optimizer.load_state_dict(run["optimizer"])
        for grads in gradients:
            for param, grad in zip(model, grads, strict=True):
                param.grad = grad
            optimizer.step()
        torch.testing.assert_close(list(model), run["continued"], rtol=0, atol=2e-5)
        with optimizer.averaged(model):
            torch.testing.assert_close(list(model), run["averaged"], rtol=0, atol=2e-5)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.int8])
def test_others_entries_in_the_state_are_saved_and_loaded(state_dtype, backend):
    def own_entries():
        history = [torch.ones(2), {"seen": torch.zeros(1, dtype=torch.int8)}]
        return {"loss": 2.0, "loss_scale": 8.0, "history": history, "best": None}

    original, untouched = (
        wf.Adam(parameters(), state_dtype=state_dtype, backend=backend) for _ in range(2)
    )
    original.state.update(count=1, totals={"seen": torch.ones(3)}, mean=torch.zeros(2))
    original.state[params_of(original)[0]].update(own_entries())
    feed(original, 2)
    resumed = wf.Adam(copies(original), backend=backend)
    for saved in (through_a_file(original.state_dict()), original.state_dict()):
        resumed.load_state_dict(saved)
    original.state["totals"]["seen"].zero_()
    original.state[params_of(original)[0]]["history"][0].zero_()

    identical(feed(resumed, [2]), feed(untouched, 3))
    identical(
        [resumed.state[key] for key in ("count", "totals", "mean")],
        [1, {"seen": torch.ones(3)}, torch.zeros(2)],
    )
    state = resumed.state[params_of(resumed)[0]]
    identical({name: state[name] for name in own_entries()}, own_entries())
