"""What avoiding projection saves: an optimizer's step beside the gradient that it follows."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median

import wolfling as wf
from wolfling.lab.contenders import MakeOptimizer
from wolfling.lab.dry_run import DryRun
from wolfling.lab.store import Store
from wolfling.lab.task import Task
from wolfling.lab.timing import clock

GRADIENT = "gradient"


def step_costs(task: Task, store: Store, device: str) -> dict[str, float]:
    """Return the milliseconds of one gradient, and of each optimizer's step on each set."""
    dry_run = DryRun(task, device)
    model = dry_run.model
    inputs, targets = (tensor.to(device) for tensor in next(iter(task.train)))

    def milliseconds(work: Callable[[], object]) -> float:
        """Take the median of as many calls as fit in a second, but of one at least."""
        marks = [clock(device)]
        while marks[-1] - marks[0] < 1 and len(marks) <= 20:
            work()
            marks.append(clock(device))
        return 1e3 * median(end - start for start, end in pairwise(marks))

    def measure() -> dict[str, float]:
        costs = {GRADIENT: milliseconds(lambda: task.loss(model(inputs), targets).backward())}
        for name, make_optimizer in _optimizers().items():
            model.load_state_dict(dry_run.start)
            optimizer = make_optimizer(model.parameters())
            optimizer.step()
            costs[name] = milliseconds(optimizer.step)
        return costs

    return store.remember({"step costs": dry_run.settings}, measure, dict)


def _optimizers() -> dict[str, MakeOptimizer]:
    """The nuclear ball is half the size of each matrix, so that it always binds."""
    box, ball = wf.Box(), wf.NuclearBall(scale=0.5)
    return {
        "box, OGD": partial(wf.SGD, constraint=box, method="project"),
        "box, Adam": partial(wf.Adam, constraint=box, method="project"),
        "box, AdaBound": partial(wf.AdaBound, constraint=box, method="project"),
        "box, FWAdaBound": partial(wf.FWAdaBound, constraint=box),
        "nuclear, AdaBound": partial(
            wf.AdaBound, constraint=ball, method="project", metric="euclidean"
        ),
        "nuclear, FWAdaBound": partial(wf.FWAdaBound, constraint=ball),
    }
