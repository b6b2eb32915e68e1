"""Traces a model with `torch.export`, down to operations that have a rule."""

import contextlib
import inspect
import io
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from wolfling._compat import tracing
from wolfling.export.errors import ExportError
from wolfling.export.lowering.recurrences import KeepingRecurrences
from wolfling.export.lowering.rules import rule_for
from wolfling.export.signature import Axis, Signature, flatten
from wolfling.export.sizes import Free, Shape, Size, check_form, simplified
from wolfling.model.examples import call, probing
from wolfling.model.state import keeping_state

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (Path(torch.__file__).parent, _PACKAGE / "export", _PACKAGE / "model")


def is_models_code(file: str) -> bool:
    return not any(map(Path(file).is_relative_to, _LIBRARIES))


@contextlib.contextmanager
def _free_lengths(model: nn.Module) -> Iterator[None]:
    """Let `len(x)` mean `x.shape[0]` in the model's code. Python's own would fix that size."""

    def length(x: Any) -> Any:
        return x.shape[0] if isinstance(x, Tensor) and x.dim() else len(x)

    with contextlib.ExitStack() as undo:
        for layer in model.modules():
            names = getattr(inspect.unwrap(layer.forward), "__globals__", {"len": len})
            if "len" not in names and not names.get("__name__", "").startswith("torch."):
                names["len"] = length
                undo.callback(names.pop, "len", None)
        yield


class _Flat(nn.Module):
    """A model that takes and returns flat tuples of tensors. It reports its outputs' form."""

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        ties: Sequence[list[Axis]],
        report: Callable[[Any], None],
    ) -> None:
        super().__init__()
        self.model, self.example_with = model, signature.example_with
        self.ties, self.report = ties, report

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        for (number, dim), *others in self.ties:
            for other, other_dim in others:
                tracing.assume(tensors[other].shape[other_dim] == tensors[number].shape[dim])
        found: list[tuple[str, Tensor]] = []
        with KeepingRecurrences(), _free_lengths(self.model):
            tree = flatten(call(self.model, self.example_with(tensors)), "output", found)
        self.report((tree, [name for name, _ in found]))
        return tuple(tensor for _, tensor in found)


class Trace:
    """A model as a list of torch's functional operations, on sizes that may be free.

    Args:
        tensors: The inputs to trace with. torch takes a size of 1 to be fixed.
        free: The axes whose sizes may vary, unless the model fixes them.
        ties: Lists of axes that have one size.

    Attributes:
        returns: The tree of the model's outputs.
        constants: The value of each parameter, and of each buffer that stays as it is.
        state: The first value of each buffer that the model changes.
        outputs: The model's outputs, and then the next value of each part of the state.
    """

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        tensors: Sequence[Tensor],
        free: Sequence[Axis],
        ties: Sequence[list[Axis]],
    ) -> None:
        # torch undoes whatever a module assigns to itself in a trace, so it reports to a function.
        reports: list[Any] = []
        flat = _Flat(model, signature, ties, lambda report: reports.append(report))
        with keeping_state(model), probing(flat), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with contextlib.redirect_stderr(io.StringIO()):  # torch prints each graph that fails.
                self.program = _traced(flat, tensors, free)
        self.returns, self.output_names = reports[-1]
        if not self.output_names:
            raise ExportError("The model returns no tensor.")
        self.nodes = [n for n in self.program.graph.nodes if n.op not in ("placeholder", "output")]
        self._read_signature()
        self._symbols: dict[sympy.Symbol, Free] = {}
        for number, (node, tensor) in enumerate(zip(self.inputs, tensors, strict=True)):
            for dim, size in enumerate(node.meta["val"].shape):
                if isinstance(size, torch.SymInt) and tracing.formula_of(size).is_Symbol:
                    symbol = Free.named(signature.name_of((number, dim)), tensor.shape[dim])
                    self._symbols.setdefault(tracing.formula_of(size), symbol)

    def _read_signature(self) -> None:
        program = self.program
        nodes = {node.name: node for node in program.graph.nodes}
        stored = {**program.state_dict, **program.constants}
        results = [(s, nodes[s.arg.name]) for s in program.graph_signature.output_specs]
        changes = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
        updates = {spec.target: node for spec, node in results if spec.kind in changes}
        self.outputs = [node for spec, node in results if spec.kind is OutputKind.USER_OUTPUT]
        self.inputs: list[Node] = []
        self.constants: dict[Node, Tensor] = {}
        self.state: dict[Node, Tensor] = {}
        self.state_names: list[str] = []
        for spec in program.graph_signature.input_specs:
            node = nodes[spec.arg.name]
            if spec.kind is InputKind.USER_INPUT:
                self.inputs.append(node)
            elif spec.target in updates:
                self.state[node] = stored[spec.target].detach().clone()
                self.state_names.append(str(spec.target).removeprefix("model."))
                self.outputs.append(updates[spec.target])
            elif isinstance(value := stored.get(spec.target), Tensor):
                self.constants[node] = value.detach()
            else:
                raise ExportError(f"export cannot compile the object {spec.target or node.name}.")

    def size_of(self, number: Any) -> Size:
        """Return one of torch's traced numbers as a size."""
        return number if isinstance(number, int | float) else self._own(tracing.formula_of(number))

    def shape_of(self, fake: Tensor) -> Shape:
        return tuple(map(self.size_of, fake.shape))

    def _own(self, formula: Any) -> Size:
        size = simplified(formula.xreplace(self._symbols))
        if isinstance(size, sympy.Basic):
            check_form(size)
        return size

    def assumptions(self) -> list[Any]:
        """Return the conditions on the sizes under which the trace holds, if none of them is 1."""
        conditions = tracing.guards_of(self.inputs[0].meta["val"])
        ranges: Mapping[Any, Any] = self.program.range_constraints
        for size, bounds in ranges.items():
            conditions += [size >= bounds.lower] if bounds.lower > 2 else []
            conditions += [size <= bounds.upper] if bounds.upper < 2**31 else []
        return [self._own(condition) for condition in conditions]


def _traced(model: nn.Module, tensors: Sequence[Tensor], free: Sequence[Axis]) -> ExportedProgram:
    shapes = tuple({d: Dim.AUTO for n, d in free if n == number} for number in range(len(tensors)))
    try:
        program = torch.export.export(model, tuple(tensors), dynamic_shapes=(shapes,), strict=False)
        table = torch.export.default_decompositions()
        for operation in [operation for operation in table if rule_for(operation)]:
            del table[operation]
        program = program.run_decompositions(table)
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(_explained(error)) from error
    for _ in range(2):
        left = {node.target for node in program.graph.nodes if not rule_for(node.target)}
        left = {
            op for op in left if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ())
        }
        further = {op: form for op in left if (form := tracing.further_decomposition(op))}
        if not further:
            break
        table.update(further)
        try:
            program = program.run_decompositions(table)
        except Exception:  # The operation will be refused under its own name.
            break
    return program


def _explained(error: Exception) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_models_code(f.filename)]
    frames = [frame for frame in frames if "contextlib" not in frame.filename]
    line = f" at {frames[-1].filename}:{frames[-1].lineno}: `{frames[-1].line}`" if frames else ""
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return (
        f"torch.export cannot trace the model{line} ({reason}). If a branch, a loop or a size "
        "depends on the values in a tensor, use torch.where or a mask."
    )
