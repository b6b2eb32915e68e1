"""Compiles a model into a C library that needs no PyTorch. `compiling` maps the other files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from wolfling.export.errors import ExportError
from wolfling.export.result import Exported
from wolfling.model.examples import Example
from wolfling.model.tensors import check_model

__all__ = ["ExportError", "Exported", "export"]


def export(
    model: nn.Module,
    example: Example,
    folder: str | os.PathLike[str],
    bits: int = 32,
    data: Iterable[Any] | None = None,
    target: str | None = None,
    dynamic_shapes: Any = None,
) -> Exported:
    """Compile a model into a C library that needs no PyTorch, and check it against the model.

    The folder gets an object file, a shared library, a C header and the weights. It is also a
    Python package that needs only NumPy. Each layer gets the dense or the sparse kernel, whichever
    suits its zeros. The model is compiled in evaluation mode, and is left as it was.

    Args:
        model: A dense, pruned or shrunk model, or one from `to_sparse`.
        example: An input: a tensor, a tuple of arguments or a dict of keyword arguments.
        folder: Its name must be an identifier. An earlier export there is replaced.
        bits: The size of a weight. Only 32 is available.
        data: Batches of inputs. The result is also checked on the first 16.
        target: "avx512", "avx2", "sse2" or "arm64". By default, the best that this machine runs.
        dynamic_shapes: The sizes that may vary, as for `torch.export.export`. The first size of
            each input is free without it, where the model allows.

    Returns:
        The error, the bytes and the latency, which are also printed. It can be called.

    Raises:
        ExportError: The model cannot be compiled, or the result differs. Nothing is written.
        FileExistsError: The folder holds something other than an export.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
        >>> result = wf.export(model, torch.randn(4, 8), "classifier")
        classifier, for ...
        >>> result(torch.randn(9, 8).numpy()).shape
        (9, 3)
    """
    check_model(model)
    if bits in (8, 4):
        raise NotImplementedError(f"export has no {bits}-bit kernels. Use bits=32.")
    if bits != 32:
        raise ValueError(f"bits must be 32, not {bits!r}.")
    from wolfling.export.compiling import Compilation  # It loads sympy and llvmlite.

    result = Compilation(model, example, Path(folder), data, target, dynamic_shapes).run()
    print(result)
    return result
