"""Experiments on the optimizers: tasks, a training loop, reports and the command line."""

from wolfling.lab.comparison import compare
from wolfling.lab.contenders import Contender
from wolfling.lab.task import Batches, Task
from wolfling.lab.tasks import load_task
from wolfling.lab.training import evaluate, train

__all__ = ["Batches", "Contender", "Task", "compare", "evaluate", "load_task", "train"]
