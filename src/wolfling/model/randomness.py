"""Random numbers that follow from a seed, and leave the caller's generators as they were."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def seeded(seed: int, model: nn.Module) -> Iterator[None]:
    """Seed the generators of the CPU and of the model's GPUs. A `DataLoader` shuffles by them."""
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an integer, not {seed!r}.")
    devices = {weight.device for weight in model.parameters() if weight.is_cuda}
    with torch.random.fork_rng(devices, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
