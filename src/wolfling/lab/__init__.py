"""Compare optimizers and ways to compress on a task of your own: its runs and their report."""

from wolfling.lab.comparison import compare
from wolfling.lab.contenders import Contender
from wolfling.lab.experiment import Experiment
from wolfling.lab.scores import evaluate
from wolfling.lab.search import Search
from wolfling.lab.task import Batches, Task
from wolfling.lab.tasks import load_task
from wolfling.lab.training import train

__all__ = [
    "Batches",
    "Contender",
    "Experiment",
    "Search",
    "Task",
    "compare",
    "evaluate",
    "load_task",
    "train",
]
