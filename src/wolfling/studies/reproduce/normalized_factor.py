"""Does a scale-free gradient-sensitive factor help, once every optimizer has its best rate?"""

from dataclasses import replace
from typing import Any, cast

import torch

import wolfling as wf
from wolfling.lab.comparison import Comparison
from wolfling.lab.contenders import Contender
from wolfling.lab.data import Location
from wolfling.lab.report import Estimate, Row, Section
from wolfling.lab.task import Batches, Task
from wolfling.lab.tasks.images import mnist
from wolfling.studies.reproduce.study import Study
from wolfling.studies.reproduce.workloads import NARROW_EPOCHS, WORKLOADS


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


def run_factors(study: Study, where: Location) -> None:
    """Try the factors on small versions of MNIST, CIFAR-10 and Penn Treebank."""
    lenet, workloads = mnist(where), [WORKLOADS[name](where) for name in ("resnet", "lstm1")]
    train = cast(Batches, lenet.train).head(10_000)
    lenet = replace(lenet, train=train, epochs=NARROW_EPOCHS, name="LeNet-5, 10,000 images")
    run_factor(study, lenet, [3e-3, 1e-2, 3e-2], [1e-3, 3e-3, 1e-2])
    for w in workloads:
        run_factor(study, w.narrow, w.adam_rates, [3e-3, 1e-2, 3e-2], weight_decay=w.weight_decay)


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
    equal = study.compare(task, contenders, "REDUCED. Each optimizer is at its best rate.")
    shorter = replace(task, epochs=task.epochs * 4 // 5, name=f"{task.name}, 20% fewer steps")
    fewer = study.compare(shorter, [normalized], "The schedule is shortened to match.")
    text = "The mean over the last epoch, at the rates chosen above."
    study.sections.append(Section(f"{task.name}: training loss", text, _rows(equal) + _rows(fewer)))


def _rows(comparison: Comparison) -> list[Row]:
    return [
        {
            "optimizer": outcome.name,
            "steps": comparison.task.total_steps,
            "training loss": Estimate.of(r.epochs[-1]["train"]["loss"] for r in outcome.converged),
        }
        for outcome in comparison.outcomes
    ]
