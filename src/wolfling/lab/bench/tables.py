"""What the suites share: each is a set of tables of interleaved timings."""

import statistics
from collections.abc import Callable, Iterable, Mapping

import torch

from wolfling.lab.report import Estimate, Row
from wolfling.lab.timing import Trial, interleave

Table = Callable[[int], tuple[str, list[Row]]]
"""Measures for a number of rounds, and returns a paragraph and the rows that it describes."""

Times = Mapping[str, list[float]]
"""The seconds that each trial took in each round."""


def time_in_turns(trials: Mapping[str, Trial], rounds: int) -> Times:
    return dict(zip(trials, interleave(list(trials.values()), rounds), strict=True))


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
