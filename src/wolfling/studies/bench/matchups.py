"""Who is timed against whom."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

import wolfling as wf
from wolfling.lab.contenders import STATES, Contender
from wolfling.sets.shaping import as_matrix

FUSED_ADAM = Contender("torch Adam, fused", torch.optim.Adam, {"fused": True})


@dataclass(frozen=True)
class Matchup:
    """Optimizers of one algorithm, which share a table.

    Attributes:
        compiled: Peers that need a C++ compiler and minutes to start.
    """

    ours: Sequence[Contender]
    peers: Sequence[Contender]
    compiled: Sequence[Contender] = ()


def build(contender: Contender, params: Iterable[Any]) -> torch.optim.Optimizer:
    """Make a contender's optimizer for some tensors or groups."""
    return contender.optimizer(params, **contender.options)


def papers() -> dict[str, Matchup]:
    """The two papers' optimizers, against the nearest algorithms that other libraries have."""
    import adabound

    warnings.filterwarnings("ignore", "This overload of", module="adabound")
    original = Contender("adabound AdaBound", adabound.AdaBound)
    return {
        "FWAdaBound": _against_pytorch_optimizer("FWAdaBound", "AdaBound", original),
        "GSAdam": _against_pytorch_optimizer("GSAdam", "DiffGrad"),
    }


def rules() -> dict[str, Matchup]:
    """Every other rule. One that no library has meets the closest that one does."""
    sgd, rmsprop = torch_paths("SGD", "foreach", "fused", momentum=0.9), _foreach("RMSprop")
    return {
        "SGD": Matchup(_ours("SGD", momentum=0.9), sgd),
        "SFW": Matchup(_ours("SFW", constraint=wf.L2Ball()), sgd),
        "Adagrad": Matchup(_ours("Adagrad"), torch_paths("Adagrad", "foreach", "fused")),
        "Adadelta": _against_pytorch_optimizer("Adadelta", "AdaDelta", *_foreach("Adadelta")),
        "RMSprop": Matchup(_ours("RMSprop"), rmsprop, [_heavyball("RMSprop")]),
        "Adam": Matchup(_ours("Adam"), [*_foreach("Adam"), FUSED_ADAM], [_ADAM_8BIT]),
        "AdamW": Matchup(
            _ours("AdamW"), torch_paths("AdamW", "foreach", "fused"), [_heavyball("AdamW")]
        ),
        "NAdam": Matchup(_ours("NAdam"), _foreach("NAdam"), [_heavyball("NAdam")]),
        "AdaBound": _against_pytorch_optimizer("AdaBound", "AdaBound"),
        "DiffGrad": _against_pytorch_optimizer("DiffGrad", "DiffGrad"),
        "AdaHMG": _against_pytorch_optimizer("AdaHMG", "DiffGrad"),
        "GSRMSprop": Matchup(_ours("GSRMSprop"), rmsprop, [_heavyball("RMSprop")]),
    }


def sets() -> dict[str, Matchup]:
    """Adam in each set, and Frank-Wolfe against projection where that is costly."""

    def adam(constraint: Any, name: str = "", **options: Any) -> Contender:
        options["constraint"] = constraint
        return Contender(name or type(constraint).__name__, partial(_fused, wf.Adam), options)

    entrywise = [wf.Box(), wf.L1Ball(), wf.L2Ball(), wf.LpBall(3), wf.Simplex()]
    shaping = [wf.KSparse(0.05), wf.KSupport(0.05), wf.GroupKSupport(0.25)]
    spectral = [wf.NuclearBall(), wf.SpectralKSupport(0.1), wf.SpectralBall()]
    project: dict[str, Any] = {"method": "project", "metric": "euclidean"}
    projected = [
        adam(wf.NuclearBall(scale=0.9), "NuclearBall, projected by Gram", **project),
        adam(_NuclearBallBySVD(scale=0.9), "NuclearBall, projected by SVD", **project),
    ]
    return {
        "Adam in a set": Matchup([*map(adam, [*entrywise, *shaping])], [FUSED_ADAM]),
        "Adam in a spectral set": Matchup([*map(adam, spectral)], projected),
    }


def options() -> dict[str, Matchup]:
    """What every optimizer can add to its step, against torch's fastest way to do without it."""
    fused = {"max_grad_norm": 1.0, "ema": 0.999}
    levels = {"in its ramp": 1000, "at its level": 0}
    sparse = [
        Contender(f"Adam, 95% sparse, {when}", wf.Adam, {"sparsity": wf.Sparsity(0.95, steps)})
        for when, steps in levels.items()
    ]
    return {
        "Clip, step and average": Matchup(
            [Contender("AdamW with max_grad_norm and ema", partial(_fused, wf.AdamW), fused)],
            [Contender("torch's three calls", _ThreeCalls)],
        ),
        "Sparsity": Matchup(sparse, [FUSED_ADAM]),
    }


class _ThreeCalls(torch.optim.AdamW):
    """Clipping, fused AdamW and a moving average, each by torch's multi-tensor call."""

    def __init__(self, params: list[nn.Parameter]) -> None:
        super().__init__(params, fused=True)
        self.weights, self.averages = list(params), [param.detach().clone() for param in params]
        self.follow = torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        super().step()
        self.follow(self.averages, self.weights, None)


SUITES = {"papers": papers, "rules": rules, "sets": sets, "options": options}


@wf.register_set("NuclearBallBySVD")
class _NuclearBallBySVD(wf.NuclearBall):
    """The textbook projection."""

    def project(self, x: Tensor) -> Tensor:
        left, values, right = torch.linalg.svd(as_matrix(x), full_matrices=False)
        return (left * wf.L1Ball(radius=self.radius).project(values) @ right).view(x.shape)


def torch_paths(name: str, *paths: str, **options: Any) -> list[Contender]:
    """Return one of torch's optimizers on some of its paths: default, foreach and fused."""
    flags = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
    optimizer = getattr(torch.optim, name)
    return [Contender(f"torch {name}, {path}", optimizer, options | flags[path]) for path in paths]


def _foreach(name: str) -> list[Contender]:
    return torch_paths(name, "foreach")


def _ours(name: str, **options: Any) -> list[Contender]:
    make = partial(_fused, getattr(wf, name), **options)
    return [
        Contender(f"{name}, {label} state", make, {"state_dtype": dtype})
        for label, dtype in STATES.items()
    ]


def _fused(cls: Any, params: list[nn.Parameter], **options: Any) -> torch.optim.Optimizer:
    return cls(params, backend="triton" if params[0].is_cuda else "auto", **options)


def _against_pytorch_optimizer(ours: str, theirs: str, *others: Contender) -> Matchup:
    def make(params: list[nn.Parameter], compile: bool = False) -> torch.optim.Optimizer:
        from pytorch_optimizer import create_optimizer

        return create_optimizer(nn.ParameterList(params), theirs, compile=compile)

    name = f"pytorch_optimizer {theirs}"
    compiled = Contender(f"{name}, compiled", make, {"compile": True})
    return Matchup(_ours(ours), [*others, Contender(name, make)], [compiled])


def _imported(module: str, name: str, params: list[nn.Parameter]) -> torch.optim.Optimizer:
    return getattr(import_module(module), name)(params)


def _heavyball(name: str) -> Contender:
    return Contender(f"HeavyBall {name}", partial(_imported, "heavyball", name))


_ADAM_8BIT = Contender("torchao Adam8bit", partial(_imported, "torchao.optim", "Adam8bit"))
