"""An export from start to end: trace, lower, build, check, and put the folder in place.

signature, freedom, capture     the model's inputs, their free sizes, and torch's trace
translating, lowering/          from torch's operations to formulas over views of memory
sizes, arrays, steps, graph     those formulas, and the steps that store them
passes                          fusing steps, and planning their memory
code/                           from steps to LLVM, on `kernels`
building, folder, runtime       the files, and the Python package among them
checking                        the comparison with torch
"""

import shlex
import warnings
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.export import folder as files
from wolfling.export.building import build
from wolfling.export.capture import Trace
from wolfling.export.checking import Checker
from wolfling.export.code.interface import MAX_RANK
from wolfling.export.errors import ExportError
from wolfling.export.freedom import Freedom, apply_requests, freedoms
from wolfling.export.graph import DTYPES
from wolfling.export.result import Exported
from wolfling.export.signature import Signature
from wolfling.export.targets import machine_for
from wolfling.export.translating import translate
from wolfling.layers import to_dense
from wolfling.layers.base import SparseLayer
from wolfling.model.comparing import outputs_of
from wolfling.model.copies import working_copy
from wolfling.model.examples import Example

CHECKED_BATCHES = 16

_OTHERWISE_AT_ONE = "The model acts otherwise at 1: export it with an example of that size."
_HIDDEN_STATE = (
    "The model remembers earlier calls in plain attributes. Each call of the export starts as the "
    "model would now. To carry a state over, keep it in a buffer that forward changes in place, or "
    "take it as an input and return it."
)


class Compilation:
    """The arguments of `export`, checked."""

    def __init__(
        self,
        model: nn.Module,
        example: Example,
        folder: Path,
        data: Iterable[Any] | None,
        target: str | None,
        dynamic_shapes: Any,
    ) -> None:
        self.folder, self.name, self.machine = folder, files.name_of(folder), machine_for(target)
        files.check_replaceable(folder)
        self.model, self.signature = _plain(model), Signature(model, example)
        for name, tensor in zip(self.signature.names, self.signature.tensors, strict=True):
            if tensor.dtype not in DTYPES or tensor.dim() > MAX_RANK:
                raise ExportError(
                    f"The input '{name}' is {tensor.dtype} with {tensor.dim()} dimensions. export "
                    f"takes floats, signed integers, uint8 and bool, in up to {MAX_RANK}."
                )
        self.requests = self.signature.requests(dynamic_shapes)
        if isinstance(data, Tensor | dict | str):
            raise TypeError("data must be batches, such as a DataLoader or inputs.split(100).")
        batches = () if data is None else islice(data, CHECKED_BATCHES)
        self.data = [self.signature.tensors_of(batch) for batch in batches]
        # If the example does not suit the model, its own error says so best.
        outputs_of(self.model, self.signature.example_with(self.signature.tensors))

    def run(self) -> Exported:
        """Export with as many free sizes as the model allows."""
        errors: list[ExportError] = []
        for freedom in freedoms(self.model, self.signature, self.requests):
            try:
                result = self.export_with(freedom)
            except ExportError as error:
                errors.append(error)
            else:
                if errors:
                    message = f"A first size stays as in the example. With it free: {errors[0]}"
                    warnings.warn(message, stacklevel=3)
                return result
        raise errors[0]

    def export_with(self, freedom: Freedom) -> Exported:
        trace = Trace(self.model, self.signature, *freedom)
        graph = translate(trace, self.machine.target)
        apply_requests(graph, self.signature, self.requests)
        if any(view.rank > MAX_RANK for view in graph.outputs):
            raise ExportError(f"An output has more than {MAX_RANK} dimensions. Flatten some.")
        with files.replacing(self.folder) as draft:
            built = build(draft, self.name, self.machine, self.signature, trace, graph)
            checker = Checker(self.model, self.signature, graph, built.model)
            if not_one := checker.check(self.data):
                for size in not_one:
                    graph.require(size >= 2, f"{size} must be at least 2. {_OTHERWISE_AT_ONE}")
                for path in list(draft.iterdir()):
                    path.unlink()
                built = build(draft, self.name, self.machine, self.signature, trace, graph)
            if checker.has_hidden_state():
                _warn(_HIDDEN_STATE)
            if built.link_failure:
                _warn(
                    f"No shared library was made, as {built.link_failure}. To finish the export, "
                    "run this with a C compiler for its target: "
                    f"cd {shlex.quote(str(self.folder))} && {built.about['link']}"
                )
            total = sum(path.stat().st_size for path in draft.iterdir())
            latency = checker.latency()
        return Exported(self.folder, built.about, built.model, checker.error, total, latency)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def _plain(model: nn.Module) -> nn.Module:
    """Return the model in ordinary layers, on the CPU, in float32. Copy it only if it is not so."""
    if any(isinstance(layer, SparseLayer) for layer in model.modules()):
        model = to_dense(model)
    tensors = list(chain(model.parameters(), model.buffers()))
    if all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in tensors):
        return model
    return working_copy(model).to("cpu", torch.float32)
