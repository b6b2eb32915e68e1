"""The drop-ins against torch's plain loop, and AdaBound against its authors' package."""

import inspect
from itertools import product

import adabound
import pytest
import torch
from support import FASTEST, feed, parameters, params_of

import wolfling as wf

DECAY = {"weight_decay": [0, 0.1], "maximize": [False, True]}
GRIDS = {
    "SGD": [
        {"momentum": [0, 0.9], "dampening": [0, 0.3], **DECAY},
        {"momentum": [0.8], "nesterov": [True], **DECAY},
    ],
    "Adagrad": [{"lr_decay": [0, 0.1], "initial_accumulator_value": [0, 0.5], **DECAY}],
    "Adadelta": [{"rho": [0.9, 0], **DECAY}],
    "RMSprop": [{"momentum": [0, 0.7], "centered": [False, True], **DECAY}],
    "Adam": [
        {"amsgrad": [False, True], "decoupled_weight_decay": [False, True], **DECAY},
        {"betas": [(0.0, 0.0), (0.5, 0.9)], "eps": [0, 1e-2]},
    ],
    "AdamW": [{"amsgrad": [False, True], **DECAY}],
    "NAdam": [{"decoupled_weight_decay": [False, True], "momentum_decay": [4e-3, 0.5], **DECAY}],
}


def grid(axes):
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


@pytest.fixture
def float64():
    """torch keeps its per-tensor numbers in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield torch.float64
    torch.set_default_dtype(torch.float32)


def assert_same_run(ours, theirs):
    for optimizer in (ours, theirs):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(12):
            feed(optimizer, [step])
            schedule.step()
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        torch.testing.assert_close(mine, other, rtol=1e-11, atol=1e-13)
        expected = {name: torch.as_tensor(value) for name, value in theirs.state[other].items()}
        state = {name: value for name, value in ours.state[mine].items() if name in expected}
        assert ours.state[mine].keys() - state.keys() <= {"step"}
        torch.testing.assert_close(state, expected, rtol=1e-11, atol=1e-13, check_dtype=False)


def cases(axes):
    """Every combination in torch's operations. Kernels, which render the same graph and take long
    to compile, have those with every option off and with every option on."""
    combinations = grid(axes)
    ends = combinations[0], combinations[-1]
    return [(options, "torch") for options in combinations] + [(one, "auto") for one in ends]


@pytest.mark.parametrize(
    ("name", "options", "backend"),
    [(name, *case) for name, grids in GRIDS.items() for axes in grids for case in cases(axes)],
    ids=str,
)
def test_drop_in_matches_torch(name, options, backend, float64):
    ours = getattr(wf, name)(parameters(dtype=float64), backend=backend, **options)
    theirs = getattr(torch.optim, name)(parameters(dtype=float64), foreach=False, **options)
    assert_same_run(ours, theirs)
    assert ours.backends() == {FASTEST if backend == "auto" else "torch"}


@pytest.mark.parametrize("name", GRIDS)
def test_complex_weights_match_torch(name, backend, float64):
    ours = getattr(wf, name)(parameters(dtype=torch.complex128), backend=backend)
    assert_same_run(ours, getattr(torch.optim, name)(parameters(dtype=torch.complex128)))


@pytest.mark.parametrize("name", GRIDS)
def test_signature_is_torchs(name):
    def arguments(cls):
        found = inspect.signature(cls).parameters.values()
        named = [(one.name, one.default, one.kind) for one in found if one.kind != one.VAR_KEYWORD]
        return [one for one in named if one[2] != inspect.Parameter.KEYWORD_ONLY], set(named)

    assert arguments(getattr(wf, name)) == arguments(getattr(torch.optim, name))


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize(
    ("options", "backend"),
    cases(
        {
            "amsbound": [False, True],
            "weight_decay": [0, 0.1],
            "gamma": [1e-3, 0.9],
            "final_lr": [0.1, 1e-4],
        }
    ),
    ids=str,
)
def test_adabound_matches_its_authors(options, backend, float64):
    ours = wf.AdaBound(parameters(dtype=float64), backend=backend, **options)
    assert_same_run(ours, adabound.AdaBound(parameters(dtype=float64), **options))


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_gradients_match_torch(name):
    def train(library):
        torch.manual_seed(0)
        table = torch.nn.Embedding(20, 4, sparse=True)
        optimizer = getattr(library, name)(table.parameters(), lr=0.1)
        for rows in ([1, 1, 5], [5, 7]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        return table.weight

    torch.testing.assert_close(train(wf), train(torch.optim))
