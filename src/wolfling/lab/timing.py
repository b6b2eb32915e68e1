"""The lab's one timer."""

import random
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter

import torch

Trial = Callable[[], float]
"""Does some work, and returns the seconds that the part to be measured took."""

_TURN = 0.02  # Seconds that each trial is repeated for in a round.


def clock(device: str = "cpu") -> float:
    """Return the time in seconds, once the device has finished its work."""
    if device != "cpu":
        torch.accelerator.synchronize()
    return perf_counter()


def seconds(work: Callable[[], object], device: str = "cpu") -> float:
    """Time one call."""
    began = clock(device)
    work()
    return clock(device) - began


def interleave(trials: Sequence[Trial], rounds: int) -> list[list[float]]:
    """Return each trial's median time in each round.

    Every round takes the trials in a new order, so that whatever else the machine does falls on
    all of them alike.
    """
    times: list[list[float]] = [[] for _ in trials]
    for number in range(-1, rounds):  # The first round warms up.
        for index in random.Random(number).sample(range(len(trials)), len(trials)):
            end, turn = perf_counter() + _TURN, [trials[index]()]
            while perf_counter() < end:
                turn.append(trials[index]())
            times[index].append(statistics.median(turn))
    return [turns[1:] for turns in times]
