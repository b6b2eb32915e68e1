"""Writes the control flow and memory accesses of a function. Its arithmetic is in `values`.

f = Function(module, "double", POINTER, I64)
x, count = f.args
with f.loop(0, count) as i:
    f.put(2 * f.get(x, F32, i), x, i)
f.finish()
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from wolfling.jit import threads, values
from wolfling.jit.target import Target
from wolfling.jit.values import (
    F32,
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Operand,
    Value,
    element_of,
    shaped_like,
    vector,
)


class Variable:
    """A value that changes in loops and branches. The optimiser keeps it in a register."""

    def __init__(self, function: "Function", kind: ir.Type) -> None:
        self._function, self._memory, self.type = function, function.array(kind), kind

    @property
    def value(self) -> Value:
        return self._function.get(self._memory, self.type)

    @value.setter
    def value(self, new: Operand) -> None:
        self._function.put(self._function.convert(new, self.type), self._memory)


class Function:
    """One function of a module. Indices count elements, and may be Python's integers."""

    def __init__(
        self, module: ir.Module, name: str, *args: ir.Type, returns: ir.Type = VOID
    ) -> None:
        self.module = module
        self.llvm = ir.Function(module, ir.FunctionType(returns, args), name)
        self.llvm.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.llvm.append_basic_block())
        self.args = [Value(self.builder, arg) for arg in self.llvm.args]

    def finish(self, result: Operand = None, *, internal: bool = False) -> "Function":
        """End the function. An `internal` one has only generated callers, and is not inlined."""
        self.leave(result)
        if internal:
            self.llvm.linkage = "internal"
            self.llvm.attributes.add("noinline")
        return self

    # Values

    def convert(self, operand: Operand, kind: ir.Type) -> Value:
        """Like `Value.to`, but it also takes a Python number, or a list with one for each lane."""
        return values.convert(self.builder, operand, kind)

    def lane_numbers(self, lanes: int, element: ir.Type = I32) -> Value:
        return self.convert(list(range(lanes)), vector(element, lanes))

    def variable(self, start: Operand, kind: ir.Type | None = None) -> Variable:
        """Return a variable of the type `kind`, or else of `start`'s. An integer is an int64."""
        variable = Variable(self, kind or (start.type if isinstance(start, Value) else I64))
        variable.value = start
        return variable

    @property
    def address(self) -> ir.Value:
        """The function as a constant pointer."""
        return ir.FormattedConstant(POINTER, self.llvm.get_reference())

    def table(self, numbers: Sequence[int] | bytes) -> Value:
        """Return a pointer to constant int64s, or bytes."""
        is_text = isinstance(numbers, bytes)
        kind = ir.ArrayType(I8 if is_text else I64, len(numbers))
        table = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        table.initializer = kind(bytearray(numbers) if is_text else list(numbers))
        table.linkage, table.global_constant = "private", True
        return Value(self.builder, ir.FormattedConstant(POINTER, table.get_reference()))

    def assembly(self, text: str, constraints: str, results: int, *args: Value) -> list[Value]:
        """Write an instruction that LLVM has no name for. It gives several int32s."""
        signature = ir.FunctionType(ir.LiteralStructType([I32] * results), [x.type for x in args])
        values = self.builder.asm(signature, text, constraints, [x.llvm for x in args], True)
        return [Value(self.builder, self.builder.extract_value(values, i)) for i in range(results)]

    def restrict(self, target: Target) -> None:
        """Compile this function for a plainer processor than the rest of its module."""
        # llvmlite's set of attributes refuses those that are strings.
        set.add(self.llvm.attributes, f'"target-features"="{",".join(target.features)}"')

    # Control flow

    def at_entry(self) -> AbstractContextManager:
        """Write at the start of the function, so that every later branch may use the values."""
        return self.builder.goto_entry_block()

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, with a positive step and an int64 index."""
        b, first = self.builder, self.convert(start, I64)
        before, (test, body, done) = b.block, (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        index = Value(b, b.phi(I64))
        index.llvm.add_incoming(first.llvm, before)
        b.cbranch((index < stop).llvm, body, done)
        b.position_at_end(body)
        yield index
        index.llvm.add_incoming((index + step).llvm, b.block)
        b.branch(test)
        b.position_at_end(done)

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        b = self.builder
        test, body, done = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        b.cbranch(condition().llvm, body, done)
        b.position_at_end(body)
        yield
        b.branch(test)
        b.position_at_end(done)

    def each_vector(
        self,
        start: Operand,
        stop: Operand,
        lanes: int,
        body: Callable[[Value, Any], None],
        is_ragged: bool = True,
    ) -> None:
        """Write `body(index, None)` for a range's full vectors, then `body(index, mask)` once.

        The second is left out if the caller knows that the range is not ragged.
        """
        stop = self.convert(stop, I64)
        full = stop - ((stop - start) & (lanes - 1)) if is_ragged else stop
        with self.loop(start, full, lanes) as index:
            body(index, None)
        if is_ragged:
            with self.if_then(full < stop, likely=False):
                body(full, self.lane_numbers(lanes) < stop - full)

    def if_then(self, condition: Operand, likely: bool | None = None) -> AbstractContextManager:
        return self.builder.if_then(self.convert(condition, I1).llvm, likely)

    def if_else(self, condition: Operand, likely: bool | None = None) -> AbstractContextManager:
        """Use it as `with f.if_else(c) as (then, otherwise)`, and enter each of those in turn."""
        return self.builder.if_else(self.convert(condition, I1).llvm, likely)

    def leave(self, result: Operand = None) -> None:
        """`return`, as the last thing in a branch."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(self.convert(result, self.llvm.ftype.return_type).llvm)

    # Calls

    def call(self, callee: "Function", *args: Operand) -> Value:
        """Call another function of the module. Arguments are converted to the types it takes."""
        pairs = zip(args, callee.args, strict=True)
        operands = [self.convert(arg, wanted.type).llvm for arg, wanted in pairs]
        return Value(self.builder, self.builder.call(callee.llvm, operands))

    def shared(self, name: str, write: Callable[[], "Function"]) -> "Function":
        """Return the module's function of this name, which `write` writes if it is not there."""
        written = vars(self.module).setdefault("shared_functions", {})
        if name not in written:
            written[name] = write()
        return written[name]

    def external(self, name: str, returns: ir.Type, *args: Value) -> Value:
        """Call a C function."""
        return values.external(self.builder, name, returns, *args)

    def share_out(self, worker: "Function", count: Operand, grain: Operand, job: Value) -> None:
        """Call `worker(begin, end, job)` on ranges that make up `count`, on torch's threads.

        A range has at least `grain` items. With a grain of 0, this thread does it all.
        """
        if not threads.have_pool():
            self.call(worker, 0, count, job)
            return
        with self.if_else(grain == 0) as (alone, shared):
            with alone:
                self.call(worker, 0, count, job)
            with shared:
                numbers = (self.convert(number, I64) for number in (0, count, grain))
                address = Value(self.builder, worker.address)
                self.external(threads.PARALLEL_FOR, I32, *numbers, address, job)

    # Memory

    def array(self, kind: ir.Type, count: int | None = None) -> Value:
        """Return a pointer to room on the stack."""
        with self.at_entry():
            memory = self.builder.alloca(kind, count)
        memory.type, memory.align = POINTER, 64 if count else None
        return Value(self.builder, memory)

    def at(self, pointer: Value, kind: ir.Type, index: Operand) -> Value:
        """Return a pointer `index` elements further on, or a vector of them for a vector index."""
        if isinstance(index, int) and index == 0:
            return pointer
        offset = self.convert(index, I64)
        address = self.builder.gep(pointer.llvm, [offset.llvm], source_etype=element_of(kind))
        address.type = shaped_like(offset.type, POINTER)
        return Value(self.builder, address)

    def get(
        self, pointer: Value, kind: ir.Type, index: Operand = 0, mask: Value | None = None
    ) -> Value:
        """Load a scalar or vector. Lanes outside `mask` touch no memory and are zero."""
        address = self.at(pointer, kind, index)
        if mask is None:
            return Value(self.builder, self.builder.load(address.llvm, typ=kind, align=1))
        operands = address, self.convert(1, I32), mask, Value(self.builder, kind(None))
        return values.intrinsic("masked.load", kind, *operands, over=[kind, POINTER])

    def put(
        self, value: Value, pointer: Value, index: Operand = 0, mask: Value | None = None
    ) -> None:
        address = self.at(pointer, value.type, index)
        if mask is None:
            self.builder.store(value.llvm, address.llvm, align=1)
        else:
            operands = value, address, self.convert(1, I32), mask
            values.intrinsic("masked.store", VOID, *operands, over=[value.type, POINTER])

    def gather(self, pointer: Value, indices: Sequence[Operand], element: ir.Type = F32) -> Value:
        """Load a vector lane by lane, which is faster than the gather instruction on most cores."""
        result = Value(self.builder, vector(element, len(indices))(ir.Undefined))
        for lane, index in enumerate(indices):
            result = result.with_lane(lane, self.get(pointer, element, index))
        return result

    def get_strided(
        self, pointer: Value, kind: ir.VectorType, stride: Operand, mask: Value | None = None
    ) -> Value:
        """Load a vector whose lanes are `stride` elements apart."""
        if isinstance(stride, int) and stride == 1:
            return self.get(pointer, kind, 0, mask)
        lanes = range(kind.count)
        if isinstance(stride, int) and stride == 2:
            wanted = self.convert([True] * kind.count, vector(I1, kind.count))
            wanted = wanted if mask is None else mask
            pairs = (number for lane in lanes for number in (lane, kind.count))
            spread = wanted.shuffle(pairs, self.convert(False, wanted.type))
            both = self.get(pointer, vector(kind.element, 2 * kind.count), 0, spread)
            return both.shuffle(2 * lane for lane in lanes)
        if mask is None:
            return self.gather(pointer, [stride * lane for lane in lanes], kind.element)
        addresses = self.at(pointer, kind, self.lane_numbers(kind.count, I64) * stride)
        return self.get_each(addresses, kind, mask)

    def get_each(self, addresses: Value, kind: ir.VectorType, mask: Value) -> Value:
        """Load each lane from its own address. Lanes outside `mask` are zero."""
        operands = addresses, self.convert(1, I32), mask, Value(self.builder, kind(None))
        return values.intrinsic("masked.gather", kind, *operands, over=[kind, addresses.type])

    def prefetch(self, address: Value, write: bool = False, level: int = 1) -> None:
        """Ask for memory to be brought into a level of the cache. Any address is safe."""
        access, keep, data = (self.convert(flag, I32) for flag in (write, 4 - level, 1))
        values.intrinsic("prefetch", VOID, address, access, keep, data, over=[POINTER])

    def fetch_add(self, pointer: Value, amount: Value, order: str = "monotonic") -> Value:
        """Add to an integer that threads share, and return what it held before."""
        before = self.builder.atomic_rmw("add", pointer.llvm, amount.llvm, order)
        return Value(self.builder, before)

    def get_shared(self, pointer: Value) -> Value:
        """Load an int64 that threads share, and see all that its writer wrote before it."""
        return Value(self.builder, self.builder.load_atomic(pointer.llvm, "acquire", 8, typ=I64))

    def exchange(self, pointer: Value, expected: Value, new: Value) -> Value:
        """Replace an integer that threads share if it is as expected, and tell whether it was."""
        pair = self.builder.cmpxchg(pointer.llvm, expected.llvm, new.llvm, "monotonic")
        return Value(self.builder, self.builder.extract_value(pair, 1))

    def move(self, source: Value, target: Value, size: Operand) -> None:
        """Copy `size` bytes. The two ranges may overlap."""
        operands = target, source, self.convert(size, I64), self.convert(False, I1)
        values.intrinsic("memmove", VOID, *operands, over=[POINTER, POINTER, I64])
