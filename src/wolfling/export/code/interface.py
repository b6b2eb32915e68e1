"""The functions that `templates/model.h` declares. Each checks all that it is given.

They are compiled for the plainest processor, so that one without the model's instructions still
gets its error.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from llvmlite import ir

from wolfling.export.arrays import Role, View
from wolfling.export.code import guards
from wolfling.export.code.memory import ALIGNMENT, SLACK, Memory
from wolfling.export.code.schedule import MAX_THREADS, write_schedule
from wolfling.export.graph import DTYPES, Graph
from wolfling.export.sizes import THREADS, Free, evaluate, simplified
from wolfling.export.targets import Machine
from wolfling.jit.function import Function
from wolfling.jit.values import F64, I1, I8, I32, I64, POINTER, Operand, Value, maximum, minimum

MAX_RANK = 8

# The words of a `tensor` and of a `model`.
_DATA, _DTYPE, _RANK, _SHAPE = range(4)
_TENSOR = _SHAPE + MAX_RANK
_WEIGHTS, _SEAL = range(2)

_WORK_FOR_A_THREAD = 4_000_000  # Starting one takes as long as half this many multiply-adds.
_PAGE = 4096  # No processor prefetches past one, into the scratch of the next thread.
_MOST_BYTES = 2.0**46


def describe(view: View) -> str:
    """Say what an input or output must be, as in "float32 of shape (x.shape[0], 3)"."""
    return f"{str(view.dtype).removeprefix('torch.')} of shape {view.shape}"


class Library:
    """The module of an exported model.

    Args:
        prefix: What the name of each C function starts with.
        names: The name of each input.
        machine: What it will run on, or None for whatever compiles it.
    """

    def __init__(
        self,
        graph: Graph,
        memory: Memory,
        prefix: str,
        names: Sequence[str],
        machine: Machine | None,
    ) -> None:
        self.graph, self.memory, self.prefix = graph, memory, prefix
        self.names, self.machine, self.module = names, machine, ir.Module(prefix)
        self.checksum = guards.checksum(memory.weights)
        schedule = write_schedule(self.module, graph, memory)
        measure = self.write_measure()
        self.write_open()
        self.write_plan(measure)
        self.write_run(measure, schedule)
        self.write_error()

    def function(self, name: str, *args: ir.Type, returns: ir.Type = I32) -> Function:
        f = Function(self.module, f"{self.prefix}_{name}", *args, returns=returns)
        if self.machine:
            f.restrict(self.machine.baseline)
        return f

    def check(self, f: Function, condition: Operand, message: str) -> None:
        with f.if_then(~f.convert(condition, I1), likely=False):
            f.leave(self.memory.status(message))

    def check_pointers(self, f: Function, *pointers: Value) -> None:
        for pointer in pointers:
            self.check(f, pointer.to(I64) != 0, "A pointer is null.")

    def write_open(self) -> None:
        f = self.function("open", POINTER, POINTER, I64)
        model, weights, size = f.args
        self.check_pointers(f, model)
        f.put(f.convert(0, I64), model, _WEIGHTS)
        self.check_pointers(f, weights)
        if self.machine and self.machine.needs:
            message = (
                f"This processor lacks instructions of the target '{self.machine.name}'. Export "
                "the model again with a target that it has, such as 'avx2' or 'sse2'."
            )
            self.check(f, guards.has_instructions(f, self.machine.needs), message)
        advice = "Use the weights.bin that was exported with this library."
        expected = self.memory.weights.nbytes
        self.check(f, size == expected, f"The weights must have {expected} bytes. {advice}")
        is_intact = guards.write_checksum(f, weights, expected) == self.checksum
        self.check(f, is_intact, f"The weights are damaged, or another model's. {advice}")
        f.put(weights, model, _WEIGHTS)
        f.put(weights.to(I64) ^ self.checksum, model, _SEAL)
        f.finish(0)

    def write_measure(self) -> Function:
        """`measure(inputs, threads, context, outputs, bytes)` checks the inputs' types and shapes.

        It fills in the context's sizes, each slot's distance from the first, each output's type
        and shape, and the bytes of the workspace.
        """
        f = self.function("measure", POINTER, I64, POINTER, POINTER, POINTER)
        inputs, threads, context, outputs, total = f.args
        self.check(f, threads >= 1, "There must be at least one thread.")
        sizes = self.read_sizes(f, inputs)
        estimates = {size: value.to(F64) for size, value in sizes.items()}
        buffers = [buffer for slot in self.memory.slots for buffer in slot.buffers]
        buffers += [
            view.buffer for view in (*self.graph.inputs, *self.graph.outputs) if view.buffer
        ]
        most = simplified(sum(buffer.bytes for buffer in buffers))
        self.check(f, evaluate(most, estimates) < _MOST_BYTES, "The inputs are too large.")

        work = evaluate(simplified(sum(step.work for step in self.graph.steps)), sizes)
        useful = minimum(maximum(work // _WORK_FOR_A_THREAD, 1), MAX_THREADS)
        sizes[THREADS] = minimum(threads, useful)
        widened = {size: maximum(value, 2) for size, value in sizes.items()}
        for condition, message, spares_ones in self.graph.requirements.values():
            self.check(f, evaluate(condition, widened if spares_ones else sizes), message)
        for size, word in self.memory.size_words.items():
            f.put(sizes[size], context, word)

        end: Operand = SLACK
        for slot in self.memory.slots:
            f.put(f.convert(end, I64), context, self.memory.places[slot.buffers[0]][0])
            largest: Operand = 0
            for size in dict.fromkeys(buffer.bytes for buffer in slot.buffers):
                largest = maximum(largest, evaluate(size, sizes))
            if slot.buffers[0].role is Role.SCRATCH:
                largest = f.convert((largest + 2 * _PAGE) & -_PAGE, I64)
                f.put(largest, context, Memory.SCRATCH_BYTES)
                largest *= sizes[THREADS]
            end = (end + largest + SLACK + ALIGNMENT - 1) & -ALIGNMENT
        f.put(f.convert(end + ALIGNMENT, I64), total)
        for number, view in enumerate(self.graph.outputs):
            for word, value in enumerate(_description(view, sizes), number * _TENSOR + _DTYPE):
                f.put(f.convert(value, I64), outputs, word)
        return f.finish(0, internal=True)

    def read_sizes(self, f: Function, inputs: Value) -> dict[Free, Value]:
        """Take each free size from the first dimension that has it, and check all the others."""
        sizes: dict[Free, Value] = {}
        for number, (name, view) in enumerate(zip(self.names, self.graph.inputs, strict=True)):
            tensor, message = f.at(inputs, I64, number * _TENSOR), _must_be(name, view)
            self.check(f, f.get(tensor, I64, _RANK) == view.rank, message)
            for word, size in enumerate(view.shape, _SHAPE):
                if isinstance(size, Free) and size not in sizes:
                    sizes[size] = f.get(tensor, I64, word)
                    is_sane = (sizes[size] >= 1) & (sizes[size] < 2**31)
                    self.check(f, is_sane, f"{size} must be at least 1, and less than 2^31.")
        for number, (name, view) in enumerate(zip(self.names, self.graph.inputs, strict=True)):
            for word, value in enumerate(_description(view, sizes), number * _TENSOR + _DTYPE):
                self.check(f, f.get(inputs, I64, word) == value, _must_be(name, view))
        return sizes

    def call_measure(
        self, f: Function, measure: Function, inputs: Value, threads: Value, *results: Value
    ) -> Value:
        """Return the context, or leave with the error."""
        context = f.array(I64, self.memory.words)
        status = f.call(measure, inputs, threads, context, *results)
        with f.if_then(status != 0):
            f.leave(status)
        return context

    def write_plan(self, measure: Function) -> None:
        f = self.function("plan", POINTER, I32, POINTER, POINTER)
        inputs, threads, outputs, size = f.args
        self.check_pointers(f, inputs, outputs, size)
        self.call_measure(f, measure, inputs, threads, outputs, size)
        f.finish(0)

    def write_run(self, measure: Function, schedule: Function) -> None:
        f = self.function("run", POINTER, POINTER, I32, POINTER, POINTER, I64)
        model, inputs, threads, outputs, workspace, size = f.args
        graph, memory = self.graph, self.memory
        self.check_pointers(f, model, inputs, outputs, workspace)
        weights = f.get(model, I64, _WEIGHTS)
        is_open = (weights != 0) & (weights ^ self.checksum == f.get(model, I64, _SEAL))
        self.check(f, is_open, f"The model is not open. Call {self.prefix}_open first.")
        planned, needed = f.array(I64, len(graph.outputs) * _TENSOR), f.array(I64)
        context = self.call_measure(f, measure, inputs, threads, planned, needed)
        advice = f"Call {self.prefix}_plan with these inputs and threads."
        self.check(f, size >= f.get(needed, I64), f"The workspace is too small. {advice}")
        for number, view in enumerate(graph.outputs):
            for word in range(number * _TENSOR + _DTYPE, number * _TENSOR + _SHAPE + view.rank):
                is_as_planned = f.get(outputs, I64, word) == f.get(planned, I64, word)
                self.check(f, is_as_planned, f"An output has the wrong type or shape. {advice}")

        f.put(f.convert(0, I64), context, Memory.STATUS)
        f.put(weights, context, memory.weights_word)
        for tensors, views in ((inputs, graph.inputs), (outputs, graph.outputs)):
            for number, view in enumerate(views):
                self.check_pointers(f, data := f.get(tensors, POINTER, number * _TENSOR + _DATA))
                f.put(data, context, memory.places[view.buffer][0])
        start = f.at(workspace, I8, -workspace.to(I64) & (ALIGNMENT - 1))
        with f.loop(memory.words - len(memory.slots), memory.words) as slot:
            f.put(f.at(start, I8, f.get(context, I64, slot)), context, slot)
        f.call(schedule, context)
        f.finish(f.get(context, I64, Memory.STATUS))

    def write_error(self) -> None:
        f = self.function("error", I32, returns=POINTER)
        messages = [*self.memory.messages, "There is no such status."]
        texts = [text.replace("\0", " ").encode(errors="replace") + b"\0" for text in messages]
        starts = f.table([0, *accumulate(map(len, texts))])
        status = minimum(f.args[0].unsigned(), len(texts) - 1)
        f.finish(f.at(f.table(b"".join(texts)), I8, f.get(starts, I64, status)))


def _must_be(name: str, view: View) -> str:
    return f"The input '{name}' must be {describe(view)}."


def _description(view: View, sizes: Mapping[Free, Operand]) -> list[Operand]:
    """The words of a `tensor` that follow its data."""
    return [DTYPES.index(view.dtype) + 1, view.rank, *(evaluate(x, sizes) for x in view.shape)]
