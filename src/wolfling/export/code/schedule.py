"""The order of the steps, and the threads that share them.

Every thread walks through all the steps. A step has one part for each thread, and a thread takes
its own part and then any that is still free. So none waits for a thread that is slow to start, or
that could not be started. Threads live for one run, which leaves the library without any state.
"""

from collections.abc import Sequence

from llvmlite import ir

from wolfling.export.code.attention import AttentionStep
from wolfling.export.code.dense import write_dense
from wolfling.export.code.loops import write_loops
from wolfling.export.code.memory import Memory
from wolfling.export.code.site import StepFunction
from wolfling.export.code.sparse import SparseStep
from wolfling.export.graph import Graph
from wolfling.export.sizes import THREADS, Free, evaluate
from wolfling.export.steps import Attention, DenseProduct, Repeat, SparseProduct, Step, Store
from wolfling.jit.function import Function
from wolfling.jit.values import I1, I32, I64, POINTER, Operand, Value, where

MAX_THREADS = 64

# Each thread has a *seat*, which is a line of the cache. These are its words.
_CLAIMS, _CONTEXT, _NUMBER, _HANDLE, _IS_STARTED = range(5)
_SEAT = 8
_SPINS = 2000  # How often a thread looks for work before it offers its core to others.


def write_schedule(module: ir.Module, graph: Graph, memory: Memory) -> Function:
    """Write `schedule(context)`, which runs the model."""
    walk = _Walk(module, graph, memory).finish(0, internal=True)
    f = Function(module, "schedule", POINTER)
    (context,) = f.args
    threads = f.get(context, I64, memory.size_words[THREADS])
    # The line before the first seat counts the parts that are finished.
    lines = f.array(I64, (1 + MAX_THREADS) * _SEAT)
    seats = f.at(lines, I64, _SEAT)
    f.put(f.convert(0, I64), lines)
    with f.loop(0, threads) as number:
        for word, value in ((_CLAIMS, f.convert(0, I64)), (_CONTEXT, context), (_NUMBER, number)):
            f.put(value, seats, number * _SEAT + word)
    null, routine = f.convert(0, I64).to(POINTER), Value(f.builder, walk.address)
    with f.loop(1, threads) as number:
        seat = f.at(seats, I64, number * _SEAT)
        failure = f.external("pthread_create", I32, f.at(seat, I64, _HANDLE), null, routine, seat)
        f.put((failure == 0).to(I64), seat, _IS_STARTED)
    f.call(walk, seats)
    with f.loop(1, threads) as number:
        seat = f.at(seats, I64, number * _SEAT)
        with f.if_then(f.get(seat, I64, _IS_STARTED)):
            f.external("pthread_join", I32, f.get(seat, I64, _HANDLE), null)
    return f.finish(internal=True)


class _Walk(Function):
    """`walk(seat)`: one thread's way through the steps."""

    def __init__(self, module: ir.Module, graph: Graph, memory: Memory) -> None:
        super().__init__(module, "walk", POINTER, returns=I64)
        self.graph, self.memory, self.claim = graph, memory, _write_claim(module)
        self.context = self.get(self.args[0], POINTER, _CONTEXT)
        self.sizes = {s: self.get(self.context, I64, w) for s, w in memory.size_words.items()}
        self.turn = self.variable(0)
        self.written: dict[str, StepFunction] = {}
        self.write_steps(graph.steps, None, 0)

    def write_steps(self, steps: Sequence[Step], symbol: Free | None, time: Operand) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                with self.loop(0, evaluate(step.count, self.sizes)) as inner_time:
                    self.write_steps(step.steps, step.time, inner_time)
            else:
                self.write_step(step, symbol, time)

    def write_step(self, step: Store | Attention, symbol: Free | None, time: Operand) -> None:
        function = _step_function(self.module, self.graph, self.memory, step, symbol)
        places = [word for buffer in function.buffers for word in self.memory.places[buffer]]
        text = str(function.llvm).replace(function.llvm.get_reference(), "")
        if (first := self.written.setdefault(text, function)) is not function:
            del self.module.globals[function.llvm.name]
        part = self.variable(-1)

        def has_claimed() -> Value:
            arguments = self.args[0], self.sizes[THREADS], self.turn.value, part.value >= 0
            part.value = self.call(self.claim, *arguments)
            return part.value >= 0

        with self.loop_while(has_claimed):
            self.call(first, self.context, self.table(places), time, part.value)
        self.turn.value += 1


def _step_function(
    module: ir.Module, graph: Graph, memory: Memory, step: Store | Attention, time: Free | None
) -> StepFunction:
    f = StepFunction(module, graph.target, memory, time)
    if isinstance(step, Attention):
        AttentionStep(f, step).write()
    elif isinstance(node := step.aggregate, DenseProduct):
        write_dense(f, step, node)
    elif isinstance(node, SparseProduct):
        SparseStep(f, step, node).write()
    else:
        write_loops(f, step)
    f.finish(internal=True)
    return f


def _write_claim(module: ir.Module) -> Function:
    """`claim(seat, threads, turn, has_finished)` gives a part, or −1 once the step is complete.

    A seat counts how often its part has been claimed, so in the step `turn` it is free at `turn`.
    """
    f = Function(module, "claim", POINTER, I64, I64, I1, returns=I64)
    seat, threads, turn, has_finished = f.args
    number = f.get(seat, I64, _NUMBER)
    seats = f.at(seat, I64, -number * _SEAT)
    finished = f.at(seats, I64, -_SEAT)
    with f.if_then(has_finished):
        f.fetch_add(finished, f.convert(1, I64), "release")
    spins = f.variable(0)
    with f.loop_while(lambda: f.get_shared(finished) < (turn + 1) * threads):
        with f.loop(number, number + threads) as other:
            part = where(other < threads, other, other - threads)
            claims = f.at(seats, I64, part * _SEAT + _CLAIMS)
            with (
                f.if_then(f.get_shared(claims) == turn),
                f.if_then(f.exchange(claims, turn, turn + 1)),
            ):
                f.leave(part)
        spins.value += 1
        with f.if_then(spins.value > _SPINS, likely=False):
            f.external("sched_yield", I32)
    return f.finish(-1, internal=True)
