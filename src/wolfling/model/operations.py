"""Watch the ATen operations that a model runs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from wolfling._compat import dispatch_mode

PRODUCTS = ("addmm", "baddbmm", "bmm", "mm")


@dataclass(frozen=True)
class Operation:
    """One call. `name` is ATen's, without the underscore that marks an in-place form.

    `shape` is that of the first argument before the call, which may have changed it.
    `function` is the overload that ran.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    shape: tuple[int, ...]
    function: Any = None

    def arg(self, position: int, key: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(key, default)


@contextmanager
def watching(observe: Callable[[Operation], None]) -> Iterator[None]:
    """Report every operation that runs in this block, after it has run."""

    def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_shape = args and isinstance(args[0], torch.Tensor) and not args[0].is_nested
        shape = args[0].shape if has_shape else ()
        result = function(*args, **kwargs)
        name = function.overloadpacket.__name__.removesuffix("_")
        observe(Operation(name, args, kwargs, result, shape, function))
        return result

    # Under inference mode, composite operations would arrive whole.
    with torch.inference_mode(False), torch.no_grad(), dispatch_mode(run):
        yield


@contextmanager
def unfused() -> Iterator[None]:
    """Make attention and recurrent layers run as matrix products and elementwise operations."""
    backends: tuple[Any, ...] = torch.backends.mkldnn, torch.backends.cudnn
    enabled = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        with (
            without_fused_paths(),
            sdpa_kernel(SDPBackend.MATH),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        for backend, value in zip(backends, enabled, strict=True):
            backend.enabled = value


@contextmanager
def without_fused_paths() -> Iterator[None]:
    """Make torch's transformers call their layers and compute padded positions, as in training."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
