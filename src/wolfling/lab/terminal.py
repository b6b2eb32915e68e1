"""What the lab shows in a terminal while it works."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

# Text is printed as it is, so that brackets in a user's names are not read as markup.
console = Console(markup=False, emoji=False, highlight=False)
if not console.is_terminal:
    console.width = 160  # A file or a pipe has no edge to wrap tables at.


def notify(text: str) -> None:
    """Print a remark on standard error."""
    Console(stderr=True).print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextmanager
def progress_bar(total: float) -> Iterator[Callable[[float, str], None]]:
    """Show a bar on standard error, and yield a function that sets its position and label."""
    errors = Console(stderr=True)
    with progress.Progress(
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=errors,
        disable=not errors.is_terminal,
        refresh_per_second=4,
        transient=True,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, label: bar.update(task, completed=done, description=label)
