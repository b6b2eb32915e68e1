"""Command-line arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from wolfling.lab.tasks import TASKS

TaskName = Annotated[
    str, Argument(metavar="TASK", help=f"{', '.join(TASKS)}, or package.module:function.")
]
Epochs = Annotated[
    int | None,
    Option(min=1, max=1_000_000, help="Passes over the data.", show_default="the task's"),
]
Seeds = Annotated[int, Option(min=1, max=1_000, help="Runs of each optimizer.")]
Data = Annotated[
    Path | None,
    Option(help="The data's folder or archive.", show_default="wolfling's cache folder"),
]
Download = Annotated[bool, Option("--download", help="Fetch missing data and check it.")]
Out = Annotated[Path, Option(help="The folder for reports. Runs found there are reused.")]
Device = Annotated[str, Option(help="Where to train, such as cpu or cuda.")]

RESULTS = Path("results")
