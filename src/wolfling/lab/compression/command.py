"""The `wolfling compress` command."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from wolfling.lab import arguments
from wolfling.lab.compression import comparison, summary
from wolfling.lab.compression.contenders import built_in
from wolfling.lab.compression.measurement import By
from wolfling.lab.errors import InputError
from wolfling.lab.tasks import load_task


def compress(
    task: arguments.TaskName,
    by: Annotated[By, Option(help="What to remove.")] = "weight",
    levels: Annotated[
        str | None,
        Option(help="The shares to remove, as in 0.9,0.95,0.98.", show_default="three of them"),
    ] = None,
    methods: Annotated[
        str | None,
        Option(help=f"By weight, some of {','.join(built_in('weight'))}.", show_default="all"),
    ] = None,
    rates: Annotated[
        str | None,
        Option(help="Multiples of each method's rate, as in 0.5,1,2.", show_default="a search"),
    ] = None,
    aim: Annotated[
        float | None,
        Option(help="The level that a ball's one run trains for.", show_default="deepest"),
    ] = None,
    per_level: Annotated[
        bool, Option("--per-level", help="Give the balls a run for each level too.")
    ] = False,
    epochs: arguments.Epochs = None,
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Compare ways to prune or factorize a model, by score, file size and latency."""
    shares = None if levels is None else _numbers("--levels", levels)
    multiples = None if rates is None else _numbers("--rates", rates)
    loaded = load_task(task, data, download)
    result = comparison.compress(
        replace(loaded, epochs=epochs or loaded.epochs),
        by,
        levels=shares,
        methods=None if methods is None else [name.strip() for name in methods.split(",")],
        rates=multiples,
        aim=aim,
        per_level=per_level,
        seeds=seeds,
        out=out,
        device=device,
    )
    summary.report(result).publish(out)


def _numbers(option: str, text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError as error:
        raise InputError(f"{option} takes numbers separated by commas, not {text!r}.") from error
