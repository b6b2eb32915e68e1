"""The software and hardware behind a result."""

import os
import platform
from importlib.metadata import version

import torch
from llvmlite.binding import get_host_cpu_name


def environment() -> dict[str, str]:
    """Describe this machine and the versions that matter."""
    return {
        **{name: version(name) for name in ("wolfling", "torch", "llvmlite", "numpy")},
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": f"{get_host_cpu_name()}, {os.cpu_count()} cores",
        "threads": str(torch.get_num_threads()),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }
