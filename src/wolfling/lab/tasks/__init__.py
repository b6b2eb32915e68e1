"""The built-in tasks, and users' own, by name."""

import pkgutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from wolfling.lab.data import Location
from wolfling.lab.errors import InputError
from wolfling.lab.task import Task
from wolfling.lab.tasks.characters import char_lstm, char_transformer
from wolfling.lab.tasks.images import cifar10, digits, fashion_mnist, mnist
from wolfling.lab.tasks.lookup import lookup
from wolfling.lab.tasks.mobilenet import mobilenet
from wolfling.lab.tasks.pretrained import distilgpt2, minilm
from wolfling.lab.tasks.text import ptb
from wolfling.lab.tasks.warped_digits import warped_digits
from wolfling.lab.training import seed_generators

TASKS: dict[str, Callable[[Location], Task]] = {
    "digits": lambda _: digits(),
    "warped-digits": lambda _: warped_digits(),
    "mnist": mnist,
    "fashion-mnist": fashion_mnist,
    "cifar10": cifar10,
    "mobilenet": mobilenet,
    "ptb": ptb,
    "char-transformer": char_transformer,
    "char-lstm": char_lstm,
    "lookup": lambda _: lookup(),
    "minilm": minilm,
    "minilm-embeddings": lambda where: minilm(where, train_embeddings=True),
    "distilgpt2": distilgpt2,
}


def load_task(name: str, data: Path | str | None = None, download: bool = False) -> Task:
    """Return a built-in task, or the one that `package.module:function` returns.

    Args:
        name: A key of `TASKS`, or a function importable from the working directory.
        data: The folder or archive that holds a built-in task's files.
        download: Whether to fetch them if they are missing.

    Examples:
        >>> load_task("digits").total_steps
        480
    """
    if name in TASKS:
        return TASKS[name](Location(data, download))
    if ":" not in name:
        raise InputError(
            f"Unknown task {name!r}. Choose from {', '.join(TASKS)}, "
            "or name your own as package.module:function."
        )
    if data or download:
        raise InputError(f"--data and --download serve the built-in tasks; {name} loads its own.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    seed_generators(0)  # So that a random split is the same each time the command runs.
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {name} as package.module:function: {error}") from error
    task = function() if callable(function) else function
    if not isinstance(task, Task):
        raise InputError(f"{name} must return a wolfling.lab.Task, not {type(task).__name__}.")
    return replace(task, name=name) if task.name == Task.name else task
