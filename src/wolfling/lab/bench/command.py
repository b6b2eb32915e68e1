"""The command, and its tables."""

import statistics
from datetime import UTC, datetime
from importlib.util import find_spec
from typing import Annotated, Any, Literal

import torch
from typer import Option

from wolfling.lab import arguments
from wolfling.lab.bench import timing
from wolfling.lab.bench.entrants import FUSED_ADAM, SUITES, Heat
from wolfling.lab.bench.memory import memory_section
from wolfling.lab.bench.shapes import MODELS
from wolfling.lab.errors import InputError
from wolfling.lab.report import Estimate, Report, Row, Section
from wolfling.lab.terminal import progress_bar
from wolfling.lab.timing import interleave
from wolfling.lab.training import check_device


def bench(
    suite: Annotated[
        Literal["papers", "rules", "sets", "memory"],
        Option(help="FWAdaBound and GSAdam, every other rule, every set, or a process's memory."),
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
    device: arguments.Device = "cpu",
) -> None:
    """Time optimizer steps beside other libraries' and the machine's memory bandwidth."""
    check_device(device)
    settings: dict[str, Any] = {"started": datetime.now(UTC).isoformat()}  # Never overwritten.
    if suite == "memory":
        if device != "cpu":
            raise InputError("the suite 'memory' measures a process on the CPU")
        sections = [memory_section()]
    else:
        heats = _heats(suite, models, only, in_loop, compiled)
        settings |= {"in_loop": in_loop, "rounds": rounds, "device": device}
        sections, probe = [], timing.bandwidth_probe(device)
        with progress_bar(len(heats)) as show:
            for done, (title, model, heat) in enumerate(heats):
                show(done, title)
                sections.append(Section(title, *_race(heat, model, in_loop, rounds, probe, device)))
    Report(f"Bench: {suite}", settings, sections).publish(out)


def _heats(
    suite: str, models: str, only: str, in_loop: bool, compiled: bool
) -> list[tuple[str, str, Heat]]:
    """Return the title, model and entrants of each table."""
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
    if compiled and suite == "rules" and not all(map(find_spec, ("heavyball", "torchao"))):
        raise InputError('the compiled peers need an extra. In a clone: pip install ".[peers]"')
    return heats


def _race(
    heat: Heat, model: str, in_loop: bool, rounds: int, probe: timing.Runner, device: str
) -> tuple[str, list[Row]]:
    """Time one heat, with fused Adam and the bandwidth probe as yardsticks."""
    field = list(dict.fromkeys([*heat, FUSED_ADAM]))
    torch.compiler.reset()  # Or the compiled peers would run into torch's limit on recompiling.
    runners = [timing.start(entrant, model, in_loop, device) for entrant in field]
    *times, probed = interleave([runner.trial for runner in (*runners, probe)], rounds)
    seconds = dict(zip(field, times, strict=True))
    rival = min(
        (one for one in heat if one.is_peer), key=lambda one: statistics.median(seconds[one])
    )

    rows: list[Row] = [
        {
            "optimizer": entrant.name,
            "ms per step": 1e3 * statistics.median(own),
            "speed / fastest peer": _speed(own, seconds[rival]),
            "speed / fused Adam": _speed(own, seconds[FUSED_ADAM]),
            "% of bandwidth": 100 * runner.traffic / probe.traffic * _speed(own, probed).mean,
            "state, bytes / weight": runner.state,
            "peak, bytes / weight": runner.state + runner.scratch,
            "first step, s": runner.first,
        }
        for entrant, runner, own in zip(field, runners, times, strict=True)
    ]
    text = (
        f"The fastest peer is {rival.name}. On {torch.get_num_threads()} threads, a.add_(b) moves "
        f"{probe.traffic / statistics.median(probed) / 1e9:.0f} GB/s. Ratios are the median ± half "
        f"the interquartile range of {rounds} interleaved rounds."
    )
    return text, rows


def _speed(own: list[float], yardstick: list[float]) -> Estimate:
    """Compare round by round, and let no interrupted round sway the result."""
    ratios = [theirs / ours for theirs, ours in zip(yardstick, own, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return Estimate(middle, (high - low) / 2)
