"""What the suites share: each is a set of tables of interleaved timings."""

import statistics
import time
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial

import torch

from wolfling.lab.report import Estimate, Row
from wolfling.lab.timing import Trial, interleave, seconds

_SETTLE = 0.04  # Seconds for an idle pool to stop spinning, or a woken one to spread over cores.

Table = Callable[[int], tuple[str, list[Row]]]
"""Measures for a number of rounds, and returns a paragraph and the rows that it describes."""

Times = Mapping[str, list[float]]
"""The seconds that each trial took in each round."""


def time_in_turns(trials: Mapping[str, Trial], rounds: int) -> Times:
    return dict(zip(trials, interleave(list(trials.values()), rounds), strict=True))


@torch.inference_mode()
def time_across_pools(
    work: Mapping[str, Callable[[], object]], rounds: int, own_pools: Container[str]
) -> Times:
    """Interleave, and let one pool's threads fall asleep before another's are timed.

    Args:
        own_pools: The names of the work that has threads of its own. The rest runs on torch's.
    """
    awake = ""

    def trial(name: str) -> float:
        nonlocal awake
        pool = name if name in own_pools else "torch"
        if pool != awake and torch.get_num_threads() > 1:
            time.sleep(_SETTLE)
            settled = time.perf_counter() + _SETTLE
            while time.perf_counter() < settled:
                work[name]()
        awake = pool
        first = seconds(work[name])  # It also brings the weights back into the cache.
        repeats = max(1, min(200, int(0.01 / first)))
        return statistics.median(seconds(work[name]) for _ in range(repeats))

    return time_in_turns({name: partial(trial, name) for name in work}, rounds)


def fastest(times: Times, names: Iterable[str]) -> str:
    return min(names, key=lambda name: statistics.median(times[name]))


def speedup(own: list[float], yardstick: list[float]) -> Estimate:
    """Compare round by round, and let no interrupted round sway the result."""
    ratios = [theirs / ours for theirs, ours in zip(yardstick, own, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return Estimate(middle, (high - low) / 2)


def ratio_note(rounds: int) -> str:
    return (
        f"Ratios are the median ± half the interquartile range of {rounds} interleaved rounds. "
        f"Threads: {torch.get_num_threads()}."
    )
