"""Does a scale-free gradient-sensitive factor help, once every optimizer has its best rate?"""

from dataclasses import replace
from typing import Any

import torch

import wolfling as wf
from wolfling.lab.comparison import Comparison
from wolfling.lab.contenders import Contender
from wolfling.lab.report import Estimate, Row, Section
from wolfling.lab.reproduce.study import Study
from wolfling.lab.task import Task


class MomentumSensitiveAdam(torch.optim.Adam):
    """A trial form of the normalized factor, with Adam's momentum as the previous gradient."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Take Adam's step, then stretch each weight's move by its factor."""
        moves = []
        for x in (x for group in self.param_groups for x in group["params"] if self.state[x]):
            g, m = x.grad, self.state[x]["exp_avg"]
            agreement = (2 * g * m / (g * g + m * m)).nan_to_num()
            moves.append((x, x.clone(), 2 / (1 + 15**-agreement)))
        super().step()
        for x, before, factor in moves:
            x.lerp_(before, 1 - factor)


def run_factor(
    study: Study, task: Task, rates: list[float], rmsprop_rates: list[float], **options: Any
) -> None:
    """Search as many rates with and without each factor, then give the factor 20% fewer steps."""
    adam, rmsprop = {"lr": rates, **options}, {"lr": rmsprop_rates, **options}
    normalized = Contender("Adam, normalized factor", wf.GSAdam, adam | {"normalize": True})
    contenders = [
        Contender("Adam", wf.Adam, adam),
        normalized,
        Contender("Adam, momentum factor", MomentumSensitiveAdam, adam),
        Contender("RMSprop", wf.RMSprop, rmsprop),
        Contender("RMSprop, normalized factor", wf.GSRMSprop, rmsprop | {"normalize": True}),
    ]
    equal = study.compare(task, contenders, "Each optimizer at its best rate.")
    shorter = replace(task, epochs=task.epochs * 4 // 5, name=f"{task.name}, 20% fewer steps")
    fewer = study.compare(shorter, [normalized], "The schedule is shortened to match.")
    text = "The mean over the last epoch, at the rates chosen above."
    study.sections.append(Section(f"{task.name}: training loss", text, _rows(equal) + _rows(fewer)))


def _rows(comparison: Comparison) -> list[Row]:
    return [
        {
            "optimizer": outcome.name,
            "steps": comparison.task.epochs * len(comparison.task.train),
            "training loss": Estimate.of(r.epochs[-1]["train"]["loss"] for r in outcome.converged),
        }
        for outcome in comparison.outcomes
    ]
