"""The `wolfling` command."""

from dataclasses import replace
from typing import Annotated

import typer

from wolfling.lab import arguments, comparison, summary
from wolfling.lab.compression.command import compress
from wolfling.lab.demo import demo
from wolfling.lab.notation import parse_contenders
from wolfling.lab.tasks import load_task
from wolfling.studies.bench.command import bench
from wolfling.studies.reproduce.command import app as reproduce

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def wolfling() -> None:
    """Train, compare and time wolfling's optimizers."""


@app.command()
def compare(
    task: arguments.TaskName,
    optimizers: Annotated[
        str,
        typer.Option(help="Such as 'SGD, Adam(lr=[1e-3, 1e-2])'. A missing lr is searched for."),
    ] = "AdamW, SpectralFWAdaBound, Muon, FWAdaBound, GSAdam",
    baseline: Annotated[
        str | None,
        typer.Option(help="Whose final score the others race to.", show_default="the first"),
    ] = None,
    time_to_score: Annotated[
        bool, typer.Option(help="Train shortened runs, to find how soon each reaches that score.")
    ] = True,
    epochs: arguments.Epochs = None,
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Find which optimizer trains a task best, at which rate, and how much sooner."""
    contenders = parse_contenders(optimizers)
    loaded = load_task(task, data, download)
    loaded = replace(loaded, epochs=epochs or loaded.epochs)
    if not time_to_score:
        baseline = None
    elif contenders[1:]:
        baseline = baseline or contenders[0].name
    result = comparison.compare(
        loaded, contenders, baseline=baseline, seeds=seeds, out=out, device=device
    )
    summary.report(result).publish(out)


app.command()(compress)
app.command()(demo)
app.command()(bench)
app.add_typer(reproduce, name="reproduce")
