"""The suite `loops`: one optimizer against each of torch's paths, in each of the hard loops."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import wolfling as wf
from wolfling.lab.contenders import Contender
from wolfling.lab.report import Row
from wolfling.lab.timing import Trial, seconds
from wolfling.lab.training import seed_generators
from wolfling.studies.bench import loops
from wolfling.studies.bench.matchups import build, torch_paths
from wolfling.studies.bench.tables import Table, fastest, ratio_note, speedup, time_in_turns


@dataclass(frozen=True)
class Case:
    """A loop, and the optimizer to run in it.

    Attributes:
        paths: Those of torch's paths that give the right result in this loop.
        period: Steps to average, where they differ and a median would hide the slow ones.
    """

    loop: Callable[[loops.Make], loops.Steps]
    optimizer: str = "Adam"
    options: Mapping[str, Any] = field(default_factory=dict)
    paths: tuple[str, ...] = ("default", "foreach", "fused")
    period: int = 1

    def contenders(self) -> list[Contender]:
        ours = Contender(f"wolfling {self.optimizer}", getattr(wf, self.optimizer), self.options)
        return [ours, *torch_paths(self.optimizer, *self.paths, **self.options)]


_UNFUSED = ("default", "foreach")
_MOMENTUM = {"lr": 0.01, "momentum": 0.9}

CASES = {
    "Steady": Case(loops.steady),
    "Sparse embedding, SGD": Case(loops.sparse_embedding, "SGD", {"lr": 0.01}, _UNFUSED),
    "Sparse embedding, Adagrad": Case(loops.sparse_embedding, "Adagrad", paths=_UNFUSED),
    "Random half": Case(loops.random_half, period=4),
    "One gradient coming and going": Case(loops.coming_and_going, period=2),
    "Replaced data": Case(loops.replaced_data),
    "Subclass of Parameter": Case(loops.subclass),
    # torch's fused kernel would pair each weight with the wrong entry of its gradient.
    "Transposed gradients": Case(loops.transposed_gradients, paths=_UNFUSED),
    "Scheduled groups": Case(loops.scheduled_groups, "SGD", _MOMENTUM),
    "Stochastic depth": Case(loops.stochastic_depth, "AdamW", period=4),
    "Layer-wise rates": Case(loops.layer_wise_rates, "AdamW"),
    "SAM": Case(loops.sharpness_aware, "SGD", _MOMENTUM),
    "Progressive unfreezing": Case(loops.progressive_unfreezing, "AdamW", period=48),
    "Stepping in backward": Case(loops.stepping_in_backward, "AdamW", paths=("fused",)),
    "First step": Case(loops.first_step, paths=("fused",)),
}


def tables() -> dict[str, Table]:
    return {title: partial(_compare, case) for title, case in CASES.items()}


def _compare(case: Case, rounds: int) -> tuple[str, list[Row]]:
    times = time_in_turns({one.name: _trial(case, one) for one in case.contenders()}, rounds)
    _, *peers = times
    rival = fastest(times, peers)
    rows: list[Row] = [
        {
            "optimizer": name,
            "ms per step": 1e3 * statistics.median(own),
            "speed / torch's fastest": speedup(own, times[rival]),
        }
        for name, own in times.items()
    ]
    return f"{case.loop.__doc__} {ratio_note(rounds)}", rows


def _trial(case: Case, contender: Contender) -> Trial:
    seed_generators(0)
    steps = case.loop(partial(build, contender))
    return lambda: statistics.fmean(seconds(next(steps)) for _ in range(case.period))
