"""The suites `papers`, `rules` and `sets`: optimizer steps on the shapes of real models."""

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import accumulate, cycle

import torch
from torch import nn

import wolfling as wf
from wolfling.lab import models
from wolfling.lab.contenders import Contender
from wolfling.lab.errors import InputError
from wolfling.lab.report import Row
from wolfling.lab.timing import Trial, seconds
from wolfling.lab.training import seed_generators
from wolfling.studies.bench.matchups import FUSED_ADAM, SUITES, Matchup, build
from wolfling.studies.bench.shapes import MODELS, shapes_of
from wolfling.studies.bench.tables import Table, fastest, ratio_note, speedup, time_in_turns

_BATCHES = {"lenet5": (50, 1, 28, 28), "densenet121": (2, 3, 32, 32), "resnet34": (2, 3, 32, 32)}


@dataclass(frozen=True)
class Started:
    """An optimizer that has taken its first step.

    Attributes:
        first: Seconds that the first step took, compilation included.
        state: Bytes of state per weight.
        scratch: The most bytes per weight that torch holds for a step beyond its state.
        traffic: The bytes of reading the gradient, and reading and writing the weights and state.
    """

    trial: Trial
    first: float
    state: float
    scratch: float
    traffic: int


def tables(suite: str, models: str, in_loop: bool, compiled: bool, device: str) -> dict[str, Table]:
    """Return a table for each of the suite's matchups on each of the models."""
    names, known = models.replace(",", " ").split(), _BATCHES if in_loop else MODELS
    if not names or set(names) - set(known):
        raise InputError(f"--models takes some of {', '.join(known)} here, not {models!r}")
    if compiled and suite == "rules" and not all(map(find_spec, ("heavyball", "torchao"))):
        raise InputError('the compiled peers need an extra. In a clone: pip install ".[peers]"')
    probe = cache(partial(_bandwidth_probe, device))
    return {
        f"{title} on {model}": partial(
            _compare, matchup, compiled, partial(_start, model, in_loop, device), probe
        )
        for model in names
        for title, matchup in SUITES[suite]().items()
    }


def _compare(
    matchup: Matchup,
    compiled: bool,
    start: Callable[[Contender], Started],
    probe: Callable[[], Started],
    rounds: int,
) -> tuple[str, list[Row]]:
    """Time one matchup, with fused Adam and the bandwidth probe as yardsticks."""
    peers = [*matchup.peers, *(matchup.compiled if compiled else ())]
    contenders = {one.name: one for one in (*matchup.ours, *peers, FUSED_ADAM)}
    torch.compiler.reset()  # Or the compiled peers would run into torch's limit on recompiling.
    started = {name: start(contender) for name, contender in contenders.items()}
    trials = {name: one.trial for name, one in started.items()}
    times = time_in_turns(trials | {"probe": probe().trial}, rounds)
    rival, probed = fastest(times, [peer.name for peer in peers]), times["probe"]
    rows: list[Row] = [
        {
            "optimizer": name,
            "ms per step": 1e3 * statistics.median(times[name]),
            "speed / fastest peer": speedup(times[name], times[rival]),
            "speed / fused Adam": speedup(times[name], times[FUSED_ADAM.name]),
            "% of bandwidth": 100
            * one.traffic
            / probe().traffic
            * speedup(times[name], probed).mean,
            "state, bytes / weight": one.state,
            "peak, bytes / weight": one.state + one.scratch,
            "first step, s": one.first,
        }
        for name, one in started.items()
    ]
    bandwidth = probe().traffic / statistics.median(probed) / 1e9
    text = f"The fastest peer is {rival}. a.add_(b) moves {bandwidth:.0f} GB/s."
    return f"{text} {ratio_note(rounds)}", rows


def _start(model: str, in_loop: bool, device: str, contender: Contender) -> Started:
    """Set a contender up, on its own or behind a real backward pass that makes new gradients."""
    seed_generators(0)
    with torch.device(device):
        params, prepare = _training(model) if in_loop else _alone(model)
    optimizer = build(contender, params)

    def trial() -> float:
        prepare()
        return seconds(optimizer.step, device)

    first, state = trial(), wf.state_bytes(optimizer)
    weights = sum(param.numel() for param in params)
    prepare()
    scratch = _peak_allocation(optimizer.step)
    return Started(trial, first, state / weights, scratch / weights, 12 * weights + 2 * state)


def _peak_allocation(work: Callable[[], object]) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces itself.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def _bandwidth_probe(device: str) -> Started:
    """`a.add_(b)` on tensors far larger than any cache."""
    a, b = torch.ones(2, 2**26, device=device)
    trial = partial(seconds, partial(a.add_, b), device)
    return Started(trial, trial(), 0, 0, 3 * a.nbytes)


def _alone(model: str) -> tuple[list[nn.Parameter], Callable[[], None]]:
    params = [nn.Parameter(0.05 * torch.randn(shape)) for shape in shapes_of(model)]
    # Under one constant gradient, all of Adam's moves would have the same size.
    noises = [0.01 * torch.randn(param.numel() + 32) for param in params]
    turns = cycle(
        [noise[start:][: p.numel()].view_as(p) for noise, p in zip(noises, params, strict=True)]
        for start in (0, 16, 32)
    )

    def prepare() -> None:
        for param, grad in zip(params, next(turns), strict=True):
            param.grad = grad

    return params, prepare


def _training(model: str) -> tuple[list[nn.Parameter], Callable[[], None]]:
    network, shape = getattr(models, model)(), _BATCHES[model]
    batches = cycle([(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(16)])

    def prepare() -> None:
        network.zero_grad()
        inputs, labels = next(batches)
        nn.functional.cross_entropy(network(inputs), labels).backward()

    return list(network.parameters()), prepare
