"""Traces a step into a graph, which tells what state it needs and is what kernels are made from."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import TypeAlias

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from wolfling import ops
from wolfling.engine.formats import Format, format_of, working_dtype
from wolfling.engine.recipe import Recipe
from wolfling.ops import Value
from wolfling.rules.base import Options, Slot, State

REDUCTIONS = (ops.dot, ops.peak)

Source: TypeAlias = Callable[[Recipe, torch.dtype, State, Options], Value]


@dataclass(frozen=True, eq=False)
class Program:
    """The step of one recipe on weights of one dtype.

    Attributes:
        source: The function that was traced.
        answer: What it returned, if anything.
        inputs: The graph's placeholders: the weights, gradient, count, state and options.
        assignments: Each value given to the weights or the state, in order.
        slots: The entries of the state that the step uses.
        formats: The format of each tensor, weights included, that is rounded when stored.
    """

    source: Source
    recipe: Recipe
    dtype: torch.dtype
    graph: Graph
    answer: Node | None
    inputs: dict[str, Node]
    assignments: list[tuple[str, Node]]
    slots: dict[str, Slot]
    formats: dict[str, Format]

    @cached_property
    def places(self) -> dict[str, torch.dtype]:
        """The dtype of each of the state's tensors that the step addresses."""
        places = {}
        for name in self.slots:
            small = self.formats.get(name)
            full = torch.float64 if name == "step" else working_dtype(self.dtype)
            places[name] = small.dtype if small else full
            if small and small.scale:
                places[f"{name}_scale"] = torch.float32
        return places

    @cached_property
    def separable(self) -> bool:
        """Whether all that it stores for a weight depends on that weight alone."""
        return not (self.assignments and any(map(is_barrier, self.graph.nodes)))


def is_field(node: Node) -> bool:
    """Whether `node` holds a number for each weight, rather than one for the tensor."""
    return bool(node.meta["field"])


def is_call(node: Node) -> bool:
    """Whether `node` needs its arguments as whole tensors."""
    return node.target is ops.cut or getattr(node.target, "__name__", None) == "opaque"


def is_barrier(node: Node) -> bool:
    """Whether `node` must wait for every entry of its arguments."""
    return is_call(node) or node.target in REDUCTIONS


class _Tracer(GraphAppendingTracer):
    def placeholder(self, name: str, field: bool = False) -> Proxy:
        proxy = self.create_proxy("placeholder", name, (), {})
        proxy.node.meta["field"] = field
        return proxy

    def to_bool(self, obj: Proxy) -> bool:
        """An option that is zero is a constant of the recipe, so a traced one is true."""
        return obj.node.op == "placeholder" or super().to_bool(obj)


class _TracedState(State):
    def __init__(self, tracer: _Tracer, recipe: Recipe) -> None:
        self.tracer, self.declared = tracer, recipe.slots
        self.values: dict[str, Proxy] = {}
        self.assignments: list[tuple[str, Node]] = []
        self.count = self["count"]
        self.resolution = resolution_of(recipe)

    def __getitem__(self, name: str) -> Value:
        if name not in self.values:
            per_tensor = name in ("count", "warm_start")
            field = name in ("weight", "grad") or not (
                per_tensor or self.declared[name].kind == "scalar"
            )
            self.values[name] = self.tracer.placeholder(name, field)
        return self.values[name]

    def __setitem__(self, name: str, value: Value) -> None:
        self.values[name] = value
        self.assignments.append((name, value.node))


def resolution_of(recipe: Recipe) -> float:
    small = format_of(recipe.state_dtype)
    return small.resolution if small else 0.0


@lru_cache(maxsize=1024)
def trace(source: Source, recipe: Recipe, dtype: torch.dtype) -> Program:
    """Record the step. A combination of options that cannot be right raises `ValueError`."""
    tracer = _Tracer(Graph())
    state = _TracedState(tracer, recipe)
    returned = source(
        recipe, dtype, state, recipe.options(map(tracer.placeholder, recipe.variables))
    )
    answer = None if returned is None else returned.node

    kinds = {name: slot.kind for name, slot in recipe.slots.items() if name in state.values}
    stored = {n: format_of(recipe.dtype_of(n), k) for n, k in kinds.items() if k != "scalar"}
    formats = {
        name: small for name, small in (stored | {"weight": format_of(dtype)}).items() if small
    }
    if formats.keys() & dict(state.assignments):
        _ = state.t  # The rounding noise needs a counter.

    graph = tracer.graph
    inputs = {str(node.target): node for node in graph.find_nodes(op="placeholder")}
    for node in graph.nodes:
        if is_barrier(node):
            node.meta["field"] = is_call(node) and node.target is not ops.cut
        elif node.op != "placeholder":
            selects = node.target is operator.getitem
            node.meta["field"] = not selects and any(map(is_field, node.all_input_nodes))
    graph.output([answer, *(node for _, node in state.assignments)]).meta["field"] = False
    graph.eliminate_dead_code()
    slots = {name: slot for name, slot in recipe.slots.items() if name in state.values}
    return Program(source, recipe, dtype, graph, answer, inputs, state.assignments, slots, formats)


@cache
def trace_function(function: Callable[..., Value], arity: int) -> tuple[list[Node], Node]:
    """Record a function that is written in `wolfling.ops`, as its inputs and its output."""
    tracer = _Tracer(Graph())
    inputs = [tracer.placeholder(f"argument{index}") for index in range(arity)]
    return [proxy.node for proxy in inputs], function(*inputs).node
