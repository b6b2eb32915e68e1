"""The command, and its tables."""

import statistics
from datetime import UTC, datetime
from typing import Annotated, Literal

import torch
from typer import Option

from wolfling.lab import arguments
from wolfling.lab.bench import timing
from wolfling.lab.bench.entrants import FUSED_ADAM, SUITES, Heat
from wolfling.lab.bench.shapes import MODELS
from wolfling.lab.errors import InputError
from wolfling.lab.report import Estimate, Report, Row, Section
from wolfling.lab.terminal import progress_bar


def bench(
    suite: Annotated[
        Literal["papers", "rules", "sets"],
        Option(help="FWAdaBound and GSAdam, every other rule, or every set."),
    ] = "papers",
    models: Annotated[
        str, Option(help=f"Whose shapes to step: {', '.join(MODELS)}.")
    ] = "lenet5, densenet121, resnet34",
    only: Annotated[str, Option(help="Keep the tables whose titles contain this text.")] = "",
    in_loop: Annotated[
        bool, Option("--in-loop", help="Time each step behind a real backward pass.")
    ] = False,
    compiled: Annotated[
        bool, Option("--compiled", help="Add the peers that need a C++ compiler. Takes minutes.")
    ] = False,
    rounds: Annotated[int, Option(min=2, max=10_000, help="Turns for each optimizer.")] = 15,
    out: arguments.Out = arguments.RESULTS,
) -> None:
    """Time optimizer steps beside other libraries' and the machine's memory bandwidth."""
    names = models.replace(",", " ").split()
    known = timing.TRAINABLE if in_loop else tuple(MODELS)
    if not names or set(names) - set(known):
        raise InputError(f"--models takes some of {', '.join(known)} here, not {models!r}")
    heats = [
        (f"{title} on {model}", model, [one for one in heat if compiled or not one.compiled])
        for model in names
        for title, heat in SUITES[suite]().items()
        if only in f"{title} on {model}"
    ]
    if not heats:
        raise InputError(f"no table of the suite {suite!r} has {only!r} in its title")

    sections, probe = [], timing.bandwidth_probe()
    with progress_bar(len(heats)) as show:
        for done, (title, model, heat) in enumerate(heats):
            show(done, title)
            sections.append(Section(title, *_race(heat, model, in_loop, rounds, probe)))
    settings = {
        "suite": suite,
        "in_loop": in_loop,
        "rounds": rounds,
        "started": datetime.now(UTC).isoformat(),  # Timings are never reused or overwritten.
    }
    Report(f"Bench: {suite}", settings, sections).publish(out)


def _race(
    heat: Heat, model: str, in_loop: bool, rounds: int, probe: timing.Runner
) -> tuple[str, list[Row]]:
    """Time one heat, with fused Adam and the bandwidth probe as yardsticks."""
    field = list(dict.fromkeys([*heat, FUSED_ADAM]))
    torch.compiler.reset()  # Or the compiled peers would run into torch's limit on recompiling.
    runners = [timing.start(entrant, model, in_loop) for entrant in field]
    *times, probed = timing.interleave([runner.trial for runner in (*runners, probe)], rounds)
    seconds = dict(zip(field, times, strict=True))
    rival = min(
        (one for one in heat if one.is_peer), key=lambda one: statistics.median(seconds[one])
    )

    def against(yardstick: list[float], own: list[float]) -> list[float]:
        return [theirs / ours for theirs, ours in zip(yardstick, own, strict=True)]

    rows: list[Row] = [
        {
            "optimizer": entrant.name,
            "ms per step": 1e3 * statistics.median(own),
            "speed / fastest peer": Estimate.of(against(seconds[rival], own)),
            "speed / fused Adam": Estimate.of(against(seconds[FUSED_ADAM], own)),
            "% of bandwidth": 100
            * runner.traffic
            / probe.traffic
            * statistics.median(against(probed, own)),
            "state bytes per weight": runner.state,
            "first step, s": runner.first,
        }
        for entrant, runner, own in zip(field, runners, times, strict=True)
    ]
    text = (
        f"The fastest peer is {rival.name}. On {torch.get_num_threads()} threads, a.add_(b) moves "
        f"{probe.traffic / statistics.median(probed) / 1e9:.0f} GB/s. Ratios are the mean and "
        f"standard deviation over {rounds} interleaved rounds."
    )
    return text, rows
