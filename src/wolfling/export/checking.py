"""Runs an exported model against the original."""

import time
from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wolfling.export.errors import ExportError
from wolfling.export.graph import Graph
from wolfling.export.runtime import Model
from wolfling.export.signature import Signature, flatten, resized
from wolfling.export.sizes import Free, is_fixed
from wolfling.model.comparing import OTHER_OUTPUTS, difference
from wolfling.model.examples import call, probing
from wolfling.model.operations import without_fused_paths
from wolfling.model.state import keeping_state

TOLERANCE = 2e-3
"""Of each entry's size plus a typical entry's. A deep model's own rounding comes near that."""

NOISE = 1e-6
"""An output may always differ by this much, since terms that cancel leave only their rounding."""


class Checker:
    """Compares the two models, and remembers the largest error.

    Attributes:
        error: The largest difference so far, as a share of its output's largest magnitude.
    """

    def __init__(
        self, model: nn.Module, signature: Signature, graph: Graph, exported: Model
    ) -> None:
        self.model, self.signature, self.graph, self.exported = model, signature, graph, exported
        self.error = 0.0

    def check(self, data: Sequence[list[Tensor]]) -> list[Free]:
        """Check the example, the data and other sizes. Return the sizes that must not be 1.

        Raises:
            ExportError: The outputs differ.
        """
        given = [("the example", self.signature.tensors), *(("a batch of data", x) for x in data)]
        for name, tensors in given:
            try:
                fault = self.fault(tensors, calls=2 if self.graph.state else 1)
            except (TypeError, ValueError) as error:
                advice = "Give dynamic_shapes for each size that varies, other than the first."
                raise ExportError(f"The export refuses {name}. {error} {advice}") from error
            _insist(fault, name)

        shapes = [view.shape for view in self.graph.inputs]
        free = list(dict.fromkeys(s for shape in shapes for s in shape if isinstance(s, Free)))
        for size in free:  # It may be at its limit, or have to stay a multiple of some number.
            others = (size.hint + 1, max(size.hint - 1, 2), 2 * size.hint)
            _insist(self.fault_at([{size: other} for other in others]), f"another {size}")
        not_one = [size for size in free if self.fault_at([{size: 1}])]
        rest = [size for size in free if size not in not_one]
        if len(rest) > 1 and self.fault_at([dict.fromkeys(rest, 1)]):
            not_one += rest
        return not_one

    def fault_at(self, choices: Sequence[dict[Free, int]]) -> str | None:
        """Compare them on the example at the first choice of other sizes that both take."""
        for sizes in choices:
            lengths = {
                (number, dim): int(size.subs({s: sizes.get(s, s.hint) for s in size.free_symbols}))
                for number, view in enumerate(self.graph.inputs)
                for dim, size in enumerate(view.shape)
                if not is_fixed(size)
            }
            with suppress(ValueError, RuntimeError, IndexError, AssertionError):
                return self.fault(resized(self.signature.tensors, lengths))
        return None

    def fault(self, tensors: Sequence[Tensor], calls: int = 1) -> str | None:
        """Say how the outputs of some calls in a row differ, if they do."""
        self.exported.reset()
        found = [x for _ in range(calls) for x in _tensors_in(self.run_exported(tensors))]
        expected = [x for outputs in self.run_original(tensors, calls) for x in outputs]
        if (fault := difference(expected, found, TOLERANCE)) and fault != OTHER_OUTPUTS:
            return fault
        for one, other in zip(expected, found, strict=True):
            if difference([one], [other], TOLERANCE):
                if not one.is_floating_point() or not torch.allclose(one, other, 0, NOISE):
                    return OTHER_OUTPUTS
            elif one.is_floating_point() and one.numel():
                gap, size = ((x.abs().nan_to_num(0, 0, 0).max().item()) for x in (one - other, one))
                self.error = max(self.error, gap / size if size else gap)
        return None

    def run_exported(self, tensors: Sequence[Tensor]) -> Any:
        example = self.signature.example_with(tensors)
        return self.exported(**example) if isinstance(example, dict) else self.exported(*example)

    def run_original(self, tensors: Sequence[Tensor], calls: int) -> list[list[Tensor]]:
        example = self.signature.example_with(tensors)
        with keeping_state(self.model), probing(self.model), without_fused_paths():
            return [_tensors_in(call(self.model, example)) for _ in range(calls)]

    def has_hidden_state(self) -> bool:
        """Whether the original remembers a call in a way that the exported model does not."""
        if self.graph.state:
            return False
        first, second = self.run_original(self.signature.tensors, calls=2)
        return difference(first, second, TOLERANCE) is not None

    def latency(self) -> float:
        """Return the median seconds of some calls on the example."""
        times: list[float] = []
        while len(times) < 3 or (len(times) < 50 and sum(times) < 0.1):
            start = time.perf_counter()
            self.run_exported(self.signature.tensors)
            times.append(time.perf_counter() - start)
        self.exported.reset()
        return median(times)


def _insist(fault: str | None, inputs: str) -> None:
    if fault:
        raise ExportError(
            f"With {inputs}, the compiled model {fault} than the original. It may hold code that a "
            "trace does not record, such as NumPy's, or amplify float32's rounding."
        )


def _tensors_in(outputs: Any) -> list[Tensor]:
    """Take either model's outputs."""
    found: list[tuple[str, Tensor]] = []
    flatten(_as_tensors(outputs), "output", found)
    return [x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True) for _, x in found]


def _as_tensors(value: Any) -> Any:
    if type(value) is dict:
        return {key: _as_tensors(part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map(_as_tensors, value))
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
