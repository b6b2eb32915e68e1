"""The software and hardware behind a result."""

import os
import platform
from importlib.metadata import version

import torch

from wolfling import jit


def environment() -> dict[str, str]:
    """Describe this machine and the versions that matter."""
    compiler, cpu = "not in use", platform.processor() or platform.machine()
    if jit.available():
        from wolfling.jit.target import host

        compiler, cpu = version("llvmlite"), host().cpu
    return {
        **{name: version(name) for name in ("wolfling", "torch", "numpy")},
        "llvmlite": compiler,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": f"{cpu}, {os.cpu_count()} cores",
        "threads": str(torch.get_num_threads()),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }
