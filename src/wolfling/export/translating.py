"""Walks through a traced program, folds what is constant, and applies a rule to the rest."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from wolfling.export.arrays import Array, Role, full
from wolfling.export.capture import Trace, is_models_code
from wolfling.export.errors import ExportError, Unsupported
from wolfling.export.graph import Graph, dtype_for
from wolfling.export.lowering.rules import Call, rule_for
from wolfling.export.passes import fused, without_unused
from wolfling.export.sizes import Shape
from wolfling.jit.target import Target

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def translate(trace: Trace, target: Target) -> Graph:
    """Return the graph of a traced model.

    Raises:
        ExportError: It has an operation that cannot be compiled.
    """
    try:
        return _Translation(trace, Graph(target)).run()
    except Unsupported as reason:
        raise ExportError(f"export cannot compile a model {reason}.") from None


class _Translation:
    """Each node's value is a tensor if it is constant, and else an array, a size or a list."""

    def __init__(self, trace: Trace, graph: Graph) -> None:
        self.trace, self.graph = trace, graph
        self.values: dict[Node, Any] = dict(trace.constants)
        self.views: dict[Node, Array] = {}

    def run(self) -> Graph:
        graph, trace = self.graph, self.trace
        for node in [*trace.inputs, *trace.state]:
            fake = node.meta["val"]
            view = graph.allocate(trace.shape_of(fake), fake.dtype, role=Role.INPUT)
            graph.inputs.append(view)
            self.values[node] = view
        graph.state = [graph.constant(tensor.contiguous()) for tensor in trace.state.values()]
        for condition in trace.assumptions():
            graph.require(condition, f"The model needs sizes with {condition}.", spares_ones=True)
        for node in trace.nodes:
            graph.origin = origin_of(node)
            try:
                self.values[node] = self.value_of(node)
            except Exception as error:  # A rule may not foresee every form of its operation.
                reason = error if isinstance(error, Unsupported) else f"in this form ({error!r})"
                operation = f"{_name_of(node)} {reason}".strip()
                raise ExportError(
                    f"export cannot compile {operation}, in {origin_of(node, in_full=True)}. "
                    "Write that part in other operations, or leave it outside the exported model."
                ) from error
        graph.origin = "the model's output"
        for node in trace.outputs:
            array = self.array_of(node)
            graph.outputs.append(graph.allocate(array.shape, array.dtype, role=Role.OUTPUT))
            graph.store(graph.outputs[-1], array)
        graph.steps = fused(without_unused(graph.steps))
        return graph

    def value_of(self, node: Node) -> Any:
        name, fake = str(node.target), node.meta.get("val")
        if node.target is operator.getitem:
            return self.part_of(node)
        if name.startswith("aten._assert_scalar"):
            return self.graph.require(map_arg(node.args[0], self.values.get), spares_ones=True)
        if name.startswith(("aten._assert", "aten.sym_constrain")):
            return None
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if not is_random and all(_is_known(self.values[x]) for x in node.all_input_nodes):
            args, kwargs = map_arg((node.args, node.kwargs), self.values.get)
            if callable(node.target) and not name.startswith("wolfling."):
                return node.target(*args, **kwargs)
        if isinstance(fake, _NUMBERS):
            return self.trace.size_of(fake)
        if (rule := rule_for(node.target)) is None:
            raise Unsupported("(it draws random numbers)" if is_random else "")

        fakes: Sequence[Any] = fake if isinstance(fake, Sequence) else [fake]
        shapes = [self.trace.shape_of(one) for one in fakes]
        for size in {size for shape in shapes for size in shape if size != 0}:
            self.graph.require(size >= 1)
        dtypes = [dtype_for(one.dtype) for one in fakes]
        call = Call(self.graph, shapes, dtypes, lambda: self.strides_of(node.all_input_nodes[0]))
        args, kwargs = map_arg((node.args, node.kwargs), self.array_of)
        result = rule(call, *args, **kwargs)
        if isinstance(result, Array):
            return self.shared(node, result.expand(call.shape))
        return [array.expand(shape) for array, shape in zip(result, shapes, strict=False)]

    def strides_of(self, node: Node) -> Shape:
        fake = node.meta["val"]
        return tuple(map(self.trace.size_of, (*fake.stride(), fake.storage_offset())))

    def part_of(self, node: Node) -> Any:
        source, index = node.args
        parts = self.values[source]  # type: ignore[index]
        if index >= len(parts):  # type: ignore[operator]
            raise Unsupported("for this one of its results")
        return self.shared(node, parts[index])

    def shared(self, node: Node, value: Any) -> Any:
        """Store a formula that several operations read, so that it is computed once."""
        readers = [user for user in node.users if "val" in user.meta or user.op == "output"]
        readers = [user for user in readers if not _reads_only_sizes(user)]
        return self.graph.cheap(value) if isinstance(value, Array) and len(readers) > 1 else value

    def array_of(self, node: Node) -> Any:
        value = self.values[node]
        if not isinstance(value, Tensor):
            return value
        if node not in self.views:
            is_number = value.dim() == 0
            self.views[node] = (
                full((), value.item(), dtype_for(value.dtype))
                if is_number
                else self.graph.constant(value)
            )
        return self.views[node]


def _is_known(value: Any) -> bool:
    return isinstance(value, Tensor | int | float)


def _reads_only_sizes(node: Node) -> bool:
    return str(node.target).startswith(("aten.sym_", "aten._assert", "aten.full_like"))


def _name_of(node: Node) -> str:
    """Name an operation as the model called it, and as torch rewrote it if that differs."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    name = str(source.target).removesuffix(".default")
    called = node.meta.get("torch_fn", ("", ""))[1].rpartition(".")[2]
    return name if called.strip("_") in name else f"{called} (as {name})"


def origin_of(node: Node, in_full: bool = False) -> str:
    """Name the layer that an operation belongs to, and the line of the model that calls it."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    layer = paths[-1].partition(".")[2] if paths else ""
    origin = f"the layer '{layer}'" if layer else "the model"
    frames = re.findall(r'File "(.*)", line (\d+).*\n *(.*)', node.meta.get("stack_trace") or "")
    if in_full and (own := [frame for frame in frames if is_models_code(frame[0])]):
        file, line, code = own[-1]
        return f"{origin}, at {file}:{line}: `{code}`"
    return origin
