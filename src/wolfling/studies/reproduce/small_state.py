"""Does bf16 or int8 state train as well as fp32 state?"""

from typing import Any

import wolfling as wf
from wolfling.lab import compression
from wolfling.lab.compression.contenders import adam_in_balls
from wolfling.lab.contenders import STATES, Contender
from wolfling.lab.data import Location
from wolfling.lab.task import Task
from wolfling.lab.tasks.images import cifar10, fashion_mnist, mnist
from wolfling.studies.reproduce.study import Study
from wolfling.studies.reproduce.workloads import WORKLOADS


def run_states(study: Study, where: Location) -> None:
    """Change nothing but the state's type, on three networks and in pruning."""
    lenet, cnn, mlp = mnist(where), cifar10(where), fashion_mnist(where)
    lstm = WORKLOADS["lstm1"](where).narrow
    compare_states(study, lenet, {wf.Adam: 1e-3, wf.FWAdaBound: 1e-3})
    compare_states(study, cnn, {wf.Adam: 5e-3})
    compare_states(study, lstm, {wf.Adam: 3e-2, wf.FWAdaBound: 3e-1})
    prune_with_states(study, mlp)


def compare_states(study: Study, task: Task, rates: dict[Any, float]) -> None:
    """Train each optimizer, at one rate, with each type of state."""
    contenders = [
        Contender(f"{cls.__name__}, {label}", cls, {"lr": lr, "state_dtype": dtype})
        for cls, lr in rates.items()
        for label, dtype in STATES.items()
    ]
    study.compare(task, contenders, "")


def prune_with_states(study: Study, task: Task) -> None:
    """Train for 95% sparsity with each type of state, and prune."""
    methods = [
        Contender(f"KSupport, {label}", adam_in_balls, {"lr": [2.5e-3], "state_dtype": dtype})
        for label, dtype in STATES.items()
    ]
    found = compression.compress(
        task, levels=[0.95], methods=methods, seeds=study.seeds, out=study.out, device=study.device
    )
    study.sections += compression.report(found).sections
    study.settings["pruning"], study.data["pruning"] = found.settings, found.points
