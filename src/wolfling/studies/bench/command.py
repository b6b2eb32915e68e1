"""The command."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import torch
from typer import Option

from wolfling.lab import arguments
from wolfling.lab.errors import InputError
from wolfling.lab.report import Report, Section
from wolfling.lab.terminal import progress_bar
from wolfling.lab.training import check_device
from wolfling.studies.bench import (
    export_suite,
    fine_tuning,
    inference_suite,
    loop_suite,
    memory,
    steps,
)
from wolfling.studies.bench.shapes import MODELS

_CPU_SUITES = {
    "loops": loop_suite,
    "memory": memory,
    "fine-tuning": fine_tuning,
    "inference": inference_suite,
    "export": export_suite,
}


def bench(
    suite: Annotated[
        Literal[
            "papers",
            "rules",
            "sets",
            "options",
            "loops",
            "memory",
            "fine-tuning",
            "inference",
            "export",
        ],
        Option(
            help="Steps of FWAdaBound and GSAdam, of every other rule, in every set, with"
            " clipping, averaging or sparsity, or in hard training loops; a process's memory;"
            " the memory and time of fine-tuning real models; sparse layers and models, run and"
            " trained; or exported models."
        ),
    ] = "papers",
    models: Annotated[
        str, Option(help=f"Whose shapes the first four suites step: {', '.join(MODELS)}.")
    ] = "lenet5, densenet121, resnet34",
    only: Annotated[str, Option(help="Keep the tables whose titles contain this text.")] = "",
    in_loop: Annotated[
        bool, Option("--in-loop", help="Time each step behind a real backward pass.")
    ] = False,
    compiled: Annotated[
        bool, Option("--compiled", help="Add the peers that need a C++ compiler. Takes minutes.")
    ] = False,
    rounds: Annotated[int, Option(min=2, max=10_000, help="Turns for each contender.")] = 15,
    threads: Annotated[
        int | None, Option(min=1, max=1024, help="CPU threads.", show_default="torch's")
    ] = None,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Time optimizer steps and sparse inference beside other libraries."""
    check_device(device)
    if suite not in _CPU_SUITES:
        tables = steps.tables(suite, models, in_loop, compiled, device)
    elif device == "cpu":
        tables = _CPU_SUITES[suite].tables()
    else:
        raise InputError(f"the suite {suite!r} runs on the CPU only")
    titles = [title for title in tables if only in title]
    if not titles:
        raise InputError(
            f"no table of the suite {suite!r} has {only!r} in its title: {'; '.join(tables)}"
        )
    if threads:
        torch.set_num_threads(threads)

    settings: dict[str, Any] = {"started": datetime.now(UTC).isoformat()}  # Never overwritten.
    settings |= {"in_loop": in_loop, "rounds": rounds, "device": device}
    sections = []
    with progress_bar(len(titles)) as show:
        for done, title in enumerate(titles):
            show(done, title)
            sections.append(Section(title, *tables[title](rounds)))
    Report(f"Bench: {suite}", settings, sections).publish(out)
