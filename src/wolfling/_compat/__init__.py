"""Every private torch name that wolfling uses."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def cpu_has_bfloat16() -> bool:
    """Whether torch multiplies bfloat16 matrices with instructions made for them.

    Without those, such products are many times slower than float32's.
    """
    limited = any(os.environ.get(f"{name}_MAX_CPU_ISA") for name in ("ONEDNN", "DNNL"))
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return bool(has_instructions and torch.backends.mkldnn.enabled and not limited)


@cache
def c_interface() -> ctypes.CDLL:
    """Return the loaded library that holds torch's stable C interface, whatever its file's name.

    Windows finds a loaded library by its bare name. Elsewhere, a search of torch's extension module
    covers the libraries that it depends on.

    Raises:
        AttributeError: If there is none, as for a function that the library lacks.
    """
    try:
        return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    except OSError as error:
        raise AttributeError(f"torch's library cannot be opened: {error}") from error


def dispatch_mode(run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> TorchDispatchMode:
    """Return a context in which every ATen operation goes to `run(function, args, kwargs)`."""

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            """Otherwise torch imports its compiler, only to tell it to stay away."""
            return False

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return run(func, args, kwargs or {})

    return Mode()
