"""How regret grows with the horizon, beside both papers' bounds."""

from collections.abc import Iterable
from itertools import product
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

import wolfling as wf
from wolfling.lab import online, schedules
from wolfling.lab.contenders import Contender
from wolfling.lab.report import Estimate, Row, Section, draw_curves, panels
from wolfling.lab.terminal import progress_bar
from wolfling.studies.reproduce.games import Problem, frank_wolfe
from wolfling.studies.reproduce.study import Study


def run_slopes(study: Study, longest: int) -> None:
    """Play every optimizer at five horizons, each twice the last, and fit regret's growth."""
    horizons = [longest // 2**n for n in range(4, -1, -1)]
    study.settings |= {"horizons": horizons, "seeds": study.seeds}
    problems = _problems()
    figure, all_axes = panels(len(problems))
    rows: list[Row] = []
    for problem, axes in zip(problems, all_axes, strict=True):
        regrets = study.data[problem.name] = _regrets(study, problem, horizons)
        curves = {name: [(horizons, seed) for seed in seeds] for name, seeds in regrets.items()}
        draw_curves(axes, curves, title=problem.name, xlabel="T", ylabel="regret")
        axes.loglog()
        for index, (name, seeds) in enumerate(regrets.items()):
            flat = [regret for seed in seeds for regret in seed]
            slope = None
            if min(flat) > 0:
                slope = Estimate(*online.fit_slope(horizons * len(seeds), flat))
                corner = (0.03, 0.94 - 0.055 * index)
                axes.annotate(f"slope {slope.mean:.2f}", corner, xycoords=axes, color=f"C{index}")
            last = Estimate.of(seed[-1] for seed in seeds)
            rows.append(
                {"problem": problem.name, "optimizer": name, "slope": slope, "regret": last}
            )
    text = (
        f"The slope of log regret on log T, ± the fit's standard error, from T = {horizons[0]:,} "
        f"to {longest:,} over {study.seeds} seeds; and the regret at the last horizon."
    )
    study.sections.append(Section("Regret", text, rows, figure))


def _problems() -> list[Problem]:
    """Their noise is Gaussian, so G is a typical norm of the first gradients and not a bound."""
    completion = online.matrix_completion()
    return [
        Problem("noisy quadratics", online.noisy_quadratics(), 2 * 10**0.5, 4.4),
        Problem("logistic regression", online.logistic_regression(), 4, 1.6),
        Problem("matrix completion", completion, 2 * completion.constraint.absolute_radius(), 4.5),
    ]


def _players(problem: Problem, rounds: int) -> list[Contender]:
    """Return each optimizer with the step sizes that its analysis asks for.

    The analysis fixes how η falls with T, but its constant is for the worst case. With it, a short
    game can end before x reaches the best point. Ten times as much shows the slope after that.
    """
    stream, eta = problem.stream, problem.eta(rounds)
    ogd = {"lr": problem.diameter / problem.gradient, "method": "project"}
    adam: dict[str, Any] = {
        "lr": problem.diameter / (2 * stream.start.numel() ** 0.5),
        "method": "project",
    }
    if not stream.constraint.weighted_projection:
        adam["metric"] = "euclidean"
    return [
        frank_wolfe("FWAdaBound", eta),
        frank_wolfe("FWAdaBound, 10η", 10 * eta),
        frank_wolfe("FWAdaBound, as printed", eta, safeguards=False),
        Contender("conditional gradient", online.OnlineConditionalGradient, {"lr": eta}),
        Contender("OGD", wf.SGD, ogd, schedules.inverse_sqrt),
        Contender("GS-Adam", _gs_adam_with_decaying_beta, adam, schedules.inverse_sqrt),
    ]


def _regrets(study: Study, problem: Problem, horizons: list[int]) -> dict[str, list[list[float]]]:
    """Return, for each optimizer and seed, the regret at each horizon."""
    regrets: dict[str, list[list[float]]] = {}
    with progress_bar(study.seeds * sum(horizons)) as show:
        played = 0
        for seed, rounds in product(range(study.seeds), horizons):
            show(played, f"{problem.name}: T = {rounds:,}, seed {seed}")
            for player in _players(problem, rounds):
                seeds = regrets.setdefault(player.name, [[] for _ in range(study.seeds)])
                seeds[seed].append(problem.play(player, rounds, seed, study.store)["regret"])
            played += rounds
    return regrets


def _gs_adam_with_decaying_beta(params: Iterable[Tensor], **options: Any) -> Optimizer:
    optimizer = wf.GSAdam(params, **options)

    def decay(*_: object) -> None:
        for group in optimizer.param_groups:
            group["betas"] = (0.99 * group["betas"][0], group["betas"][1])

    optimizer.register_step_post_hook(decay)
    return optimizer
