"""Who is timed against whom."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import wolfling as wf
from wolfling.lab.contenders import STATES
from wolfling.sets.shaping import as_matrix

Build = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True)
class Entrant:
    """An optimizer to time. One that is `compiled` needs a C++ compiler and minutes to start."""

    name: str
    build: Build
    is_peer: bool = True
    compiled: bool = False


Heat = list[Entrant]
"""Optimizers of one algorithm, whose steps are interleaved."""

FUSED_ADAM = Entrant("torch Adam, fused", partial(torch.optim.Adam, fused=True))


def papers() -> dict[str, Heat]:
    """The two papers' optimizers, against the nearest algorithms that other libraries have."""
    import adabound

    warnings.filterwarnings("ignore", "This overload of", module="adabound")
    return {
        "FWAdaBound": [
            *_ours("FWAdaBound"),
            Entrant("adabound AdaBound", adabound.AdaBound),
            *_pytorch_optimizer("AdaBound"),
        ],
        "GSAdam": [*_ours("GSAdam"), *_pytorch_optimizer("DiffGrad")],
    }


def rules() -> dict[str, Heat]:
    """Every other rule. One that no library has meets the closest that one does."""
    sgd = list(_torch("SGD", fused=True, momentum=0.9))
    return {
        "SGD": [*_ours("SGD", momentum=0.9), *sgd],
        "SFW": [*_ours("SFW", constraint=wf.L2Ball()), *sgd],
        "Adagrad": [*_ours("Adagrad"), *_torch("Adagrad", fused=True)],
        "Adadelta": [*_ours("Adadelta"), *_torch("Adadelta"), *_pytorch_optimizer("AdaDelta")],
        "RMSprop": [*_ours("RMSprop"), *_torch("RMSprop"), _heavyball("RMSprop")],
        "Adam": [*_ours("Adam"), *_torch("Adam"), FUSED_ADAM, _adam_8bit()],
        "AdamW": [*_ours("AdamW"), *_torch("AdamW", fused=True), _heavyball("AdamW")],
        "NAdam": [*_ours("NAdam"), *_torch("NAdam"), _heavyball("NAdam")],
        "AdaBound": [*_ours("AdaBound"), *_pytorch_optimizer("AdaBound")],
        "DiffGrad": [*_ours("DiffGrad"), *_pytorch_optimizer("DiffGrad")],
        "AdaHMG": [*_ours("AdaHMG"), *_pytorch_optimizer("DiffGrad")],
        "GSRMSprop": [*_ours("GSRMSprop"), *_torch("RMSprop"), _heavyball("RMSprop")],
    }


def sets() -> dict[str, Heat]:
    """Adam in each set, and Frank-Wolfe against projection where that is costly."""

    def adam(constraint: Any, name: str = "", is_peer: bool = False, **options: Any) -> Entrant:
        build = partial(_fused, wf.Adam, constraint=constraint, **options)
        return Entrant(name or type(constraint).__name__, build, is_peer)

    entrywise = [wf.Box(), wf.L1Ball(), wf.L2Ball(), wf.LpBall(3), wf.Simplex()]
    shaping = [wf.KSparse(0.05), wf.KSupport(0.05), wf.GroupKSupport(0.25)]
    project: dict[str, Any] = {"method": "project", "metric": "euclidean"}
    return {
        "Adam in a set": [*map(adam, [*entrywise, *shaping]), FUSED_ADAM],
        "Adam in a spectral set": [
            *map(adam, [wf.NuclearBall(), wf.SpectralKSupport(0.1), wf.SpectralBall()]),
            adam(wf.NuclearBall(scale=0.9), "NuclearBall, projected by Gram", True, **project),
            adam(_NuclearBallBySVD(scale=0.9), "NuclearBall, projected by SVD", True, **project),
        ],
    }


SUITES = {"papers": papers, "rules": rules, "sets": sets}


@wf.register_set("NuclearBallBySVD")
class _NuclearBallBySVD(wf.NuclearBall):
    """The textbook projection."""

    def project(self, x: Tensor) -> Tensor:
        left, values, right = torch.linalg.svd(as_matrix(x), full_matrices=False)
        return (left * wf.L1Ball(radius=self.radius).project(values) @ right).view(x.shape)


def _ours(name: str, **options: Any) -> Iterator[Entrant]:
    for label, dtype in STATES.items():
        build = partial(_fused, getattr(wf, name), state_dtype=dtype, **options)
        yield Entrant(f"{name}, {label} state", build, is_peer=False)


def _fused(cls: Any, params: list[nn.Parameter], **options: Any) -> torch.optim.Optimizer:
    return cls(params, backend="triton" if params[0].is_cuda else "auto", **options)


def _torch(name: str, fused: bool = False, **options: Any) -> Iterator[Entrant]:
    for way in ("foreach", "fused")[: 1 + fused]:
        build = partial(getattr(torch.optim, name), **{way: True}, **options)
        yield Entrant(f"torch {name}, {way}", build)


def _pytorch_optimizer(name: str) -> Iterator[Entrant]:
    def build(params: list[nn.Parameter], compiled: bool) -> torch.optim.Optimizer:
        from pytorch_optimizer import create_optimizer

        return create_optimizer(nn.ParameterList(params), name, compile=compiled)

    yield Entrant(f"pytorch_optimizer {name}", partial(build, compiled=False))
    yield Entrant(
        f"pytorch_optimizer {name}, compiled", partial(build, compiled=True), compiled=True
    )


def _heavyball(name: str) -> Entrant:
    def build(params: list[nn.Parameter]) -> torch.optim.Optimizer:
        import heavyball

        return getattr(heavyball, name)(params)

    return Entrant(f"HeavyBall {name}", build, compiled=True)


def _adam_8bit() -> Entrant:
    def build(params: list[nn.Parameter]) -> torch.optim.Optimizer:
        from torchao.optim import Adam8bit

        return Adam8bit(params)

    return Entrant("torchao Adam8bit", build, compiled=True)
