"""The MNIST experiments of Liu et al. (2021), on our reconstruction of their factor."""

from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

import wolfling as wf
from wolfling.lab import models, schedules
from wolfling.lab.contenders import Contender
from wolfling.lab.task import Task
from wolfling.lab.training import Training, seed_generators, train
from wolfling.studies.reproduce.study import Study

LR = 0.01
RMSPROP = {"lr": LR, "alpha": 0.9}  # At torch's 0.99 the first steps saturate the softmax.


def summed_squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    """The squared distance of the probabilities from the labels, summed over the batch."""
    return (outputs.softmax(1) - nn.functional.one_hot(labels, outputs.shape[1])).square().sum()


def paper_tasks(mnist: Task) -> list[Task]:
    """Return the paper's protocol under each loss that it may have used."""
    task = replace(mnist, model=partial(models.lenet5, hidden=()), schedule=schedules.constant)
    return [
        replace(task, name="MNIST, summed squared error", loss=summed_squared_error),
        replace(task, name="MNIST, mean cross-entropy"),
    ]


def paper_contenders(base: float) -> list[Contender]:
    """Return the paper's seven optimizers. Those that torch has are torch's own."""
    return [
        Contender("AdaGrad", torch.optim.Adagrad, {"lr": LR}),
        Contender("diffGrad", wf.DiffGrad, {"lr": LR}),
        Contender("AdaHMG", wf.AdaHMG, {"lr": LR}),
        Contender("Adam", torch.optim.Adam, {"lr": LR}),
        Contender("GS-Adam", wf.GSAdam, {"lr": LR, "base": base}),
        Contender("RMSprop", torch.optim.RMSprop, RMSPROP),
        Contender("GS-RMSprop", wf.GSRMSprop, RMSPROP | {"base": base}),
    ]


def run_mnist(study: Study, mnist: Task) -> None:
    """Compare the seven optimizers and the normalized factor under each loss, then the bases."""
    contenders = [
        *paper_contenders(base=15),
        Contender("GS-Adam, normalized", wf.GSAdam, {"lr": LR, "normalize": True}),
        Contender("GS-RMSprop, normalized", wf.GSRMSprop, RMSPROP | {"normalize": True}),
    ]
    tasks = paper_tasks(mnist)
    for task in tasks:
        text = (
            f"One dense layer, constant lr {LR}, base 15. Over Adam's first steps the mean of "
            f"|g·q| is {mean_gradient_product(task):.1g}; the paper's factor is 1 where it is 0."
        )
        study.compare(task, contenders, text)
    bases = [Contender(f"base {base}", wf.GSAdam, {"lr": LR, "base": base}) for base in (5, 10, 15)]
    study.compare(replace(tasks[0], name="Bases"), bases, "GS-Adam under summed squared error.")


def mean_gradient_product(task: Task, steps: int = 200) -> float:
    """Measure the size of the product of successive gradients, which drives the factor."""
    gradients: list[Tensor] = []

    def record(training: Training) -> None:
        grads = (p.grad for p in training.model.parameters() if p.grad is not None)
        gradients.append(torch.cat([grad.flatten() for grad in grads]))

    seed_generators(0)
    short = replace(task, train=list(islice(task.train, steps)), epochs=1)
    train(short, partial(torch.optim.Adam, lr=LR), after_step=record)
    stacked = torch.stack(gradients)
    return (stacked[1:] * stacked[:-1]).abs().mean().item()
