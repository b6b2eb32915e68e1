"""Confirms that many tensors are as they were checked, and reads their addresses, in one call.

It does in machine code what `bucket.is_unchanged` does, about thirty times as fast. A tensor's
fingerprint is its Python type, its dispatch keys and a hash of its dtype, device and shape.
torch's stable C interface gives those last, and is only asked once the first two have matched.
"""

import ctypes
from array import array
from enum import IntEnum
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir

from wolfling import jit
from wolfling._compat import tensors as private
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.layout import HEADER
from wolfling.jit import compiler
from wolfling.jit.arithmetic import Arithmetic
from wolfling.jit.builder import I1, I8, I32, I64, POINTER, Register

if TYPE_CHECKING:
    from wolfling.engine.addresses import AddressTable

_NOTES = 4  # For each tensor: its type, its keys, the hash, and the bytes of one entry.
_NONE = id(None)
_ODD = 0x2545F4914F6CDD1D


class _Job(IntEnum):
    TABLE = 0
    POSITIONS = 1
    HAS_GRAD = 2
    CHANGED = 3  # Receives the places of the entries that have changed.
    NAMES = 4  # The Python strings that name the state's buffers, then what is known by identity.
    ENTRIES = 5
    BUFFERS = 6
    PINNED = 7
    CODES = 8  # How many of the pinned are tensors, whose version must stay too.
    STEPS_IDLE = 9
    CHANGES = 10  # An output, as is the next.
    HAS_MOVED = 11


@cache
def available() -> bool:
    """Whether this build of torch and Python lays out its objects as the code expects."""
    try:
        return jit.shortcuts() and private.tensor_offsets() is not None and bool(_compile())
    except AttributeError:
        return False


class Watcher:
    """Fills one address table."""

    def __init__(self, table: "AddressTable") -> None:
        self._entries = entries = table.entries
        step, state = entries[0].step, [name for name, _ in table.buffers[2:]]
        self._names = [*state, *step.codes, *step.metadata]
        pinned = len(step.codes) + len(step.metadata)
        blank = array("q", [1] + [0] * (_NOTES * len(table.buffers) + 2 * pinned))
        for entry in entries:
            if entry.fingerprint is None:  # Its first word asks for it to be taken.
                entry.fingerprint = blank[:]
        table.words[:, 3] = [entry.fingerprint.buffer_info()[0] for entry in entries]
        self._changed = np.zeros(len(entries), np.int64)
        names = np.array([id(name) for name in self._names], np.int64)
        self._arrays = table.words, table.positions, table.has_grad, self._changed, names
        counts = len(entries), len(table.buffers), pinned, len(step.codes), entries[0].steps_idle
        addresses = (one.ctypes.data for one in self._arrays)
        self._job = (ctypes.c_int64 * len(_Job))(*addresses, *counts)
        self._function = _compile()[1]

    def read(self, tensors: StepTensors) -> tuple[list[Entry], bool]:
        """Return the entries that have changed, and whether some weights have a new address."""
        self._function(tensors.params, tensors.grads, tensors.states, tensors.held, self._job)
        changes, has_moved = self._job[-2:]
        return [self._entries[i] for i in self._changed[:changes]] if changes else [], bool(
            has_moved
        )


@cache
def _compile() -> tuple[compiler.Compiled, Any]:
    module = ir.Module()
    _Reader(module, _Check(module).function)
    compiled = compiler.Compiled(module)
    types = *[ctypes.py_object] * 4, ctypes.c_void_p
    return compiled, compiled.function("read", *types, convention=ctypes.PYFUNCTYPE)


class _Python(Arithmetic):
    def number(self, pointer: Register) -> Register:
        return self.ptrtoint(pointer, I64)

    def is_as_noted(
        self, value: Register, notes: Register, index: Any, takes: Register
    ) -> Register:
        """Compare a word with its note, which it first replaces if the fingerprint is taken."""
        self.put(noted := self.select(takes, value, self.get(notes, I64, index)), notes, index)
        return self.compare("==", noted, value)


class _Check(_Python):
    """`check(tensor, notes, takes, address, fits)`: set `fits` to 0, or else fill `address`."""

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module, "check", POINTER, POINTER, I1, POINTER, POINTER)
        tensor, notes, takes, address, self.fits = self.args
        handle_offset, keys_offset = private.tensor_offsets() or (0, 0)
        self.require(self.compare("!=", self.number(tensor), 0))
        self.require(self.is_as_noted(self.get(tensor, I64, 1), notes, 0, takes))
        self.handle = self.at(tensor, I8, handle_offset)
        keys = self.get(self.at(self.get(self.handle, POINTER), I8, keys_offset), I64)
        self.require(self.is_as_noted(keys, notes, 1, takes))

        digest, last = self.variable(I64), self.variable(I64)
        self.put(self.ask("dim", I64), digest)
        self.put(self.ask("storage_offset", I64), last)
        sizes, strides = self.ask("sizes", POINTER), self.ask("strides", POINTER)
        with self.loop(0, self.get(digest, I64)) as dim:
            size = self.get(sizes, I64, dim)
            stride = self.where(self.compare(">", size, 1), self.get(strides, I64, dim), I64(0))
            self.put(self.multiply_add(self.minus(size, 1), stride, self.get(last, I64)), last)
            self.mix(digest, size, stride)
        self.mix(digest, dtype := self.ask("dtype", I32), self.ask("device_index", I32))
        self.require(self.is_as_noted(self.get(digest, I64), notes, 2, takes))

        with self.if_then(takes, likely=False):
            size = self.external("aoti_torch_dtype_element_size", I64, dtype)
            self.put(
                self.where(self.compare("==", self.ask("numel", I64), 0), I64(0), size), notes, 3
            )
        needed = self.mul(self.plus(self.get(last, I64), 1), self.get(notes, I64, 3))
        self.require(self.compare("<=", needed, self.ask("storage_size", I64)))
        self.put(self.ask("data_ptr", I64), address)
        self.ret_void()

    def require(self, condition: Register) -> None:
        with self.if_then(self.not_(condition), likely=False):
            self.put(I8(0), self.fits)
            self.ret_void()

    def ask(self, field: str, kind: ir.Type) -> Register:
        output = self.variable(kind)
        status = self.external(f"aoti_torch_get_{field}", I32, self.handle, output)
        self.require(self.compare("==", status, 0))
        return self.get(output, kind)

    def mix(self, digest: Register, *words: Register) -> None:
        for word in words:
            mixed = self.times(self.xor(self.get(digest, I64), self.convert(word, I64)), _ODD)
            self.put(self.xor(mixed, self.lshr(mixed, I64(29))), digest)


class _Reader(_Python):
    """`read(params, grads, states, held, job)`: each entry's row of the table."""

    def __init__(self, module: ir.Module, check: ir.Function) -> None:
        super().__init__(module, "read", *[POINTER] * 5)
        *lists, self.held, job = self.args
        self.words = {w: self.get(job, POINTER if w < _Job.ENTRIES else I64, w) for w in _Job}
        self.check, self.fits = check, self.variable(I8)
        self.put(I64(0), job, _Job.CHANGES)
        self.put(I64(0), job, _Job.HAS_MOVED)
        width = self.plus(self.words[_Job.BUFFERS], len(HEADER))
        with self.loop(0, self.words[_Job.ENTRIES]) as place:
            position = self.get(self.words[_Job.POSITIONS], I64, place)
            param, grad, state = (
                self.external("PyList_GetItem", POINTER, x, position) for x in lists
            )
            has_grad = self.compare("!=", self.number(grad), _NONE)
            self.put(self.zext(has_grad, I8), self.words[_Job.HAS_GRAD], place)
            self.row = self.at(self.words[_Job.TABLE], I64, self.mul(place, width))
            self.notes = self.get(self.row, POINTER, HEADER.index("fingerprint"))
            self.takes = self.compare("!=", self.get(self.notes, I64), 0)
            steps_idle = self.compare("!=", self.words[_Job.STEPS_IDLE], 0)
            with self.if_then(self.or_(self.or_(has_grad, steps_idle), self.takes)):
                self.put(I8(1), self.fits)
                before = self.get(self.row, I64, len(HEADER))
                self.emit_entry(param, grad, has_grad, state)
                self.put(I64(0), self.notes)
                with self.if_then(self.compare("!=", before, self.get(self.row, I64, len(HEADER)))):
                    self.put(I64(1), job, _Job.HAS_MOVED)
                with self.if_then(self.compare("==", self.get(self.fits, I8), 0), likely=False):
                    self.put(
                        place, self.words[_Job.CHANGED], count := self.get(job, I64, _Job.CHANGES)
                    )
                    self.put(self.plus(count, 1), job, _Job.CHANGES)
        self.ret_void()

    def emit_entry(
        self, param: Register, grad: Register, has_grad: Register, state: Register
    ) -> None:
        buffers = self.words[_Job.BUFFERS]
        self.emit_check(param, I64(0))
        with self.if_then(has_grad):
            self.emit_check(grad, I64(1))
        with self.if_then(self.compare("==", self.number(state), _NONE), likely=False):
            self.put(I8(0), self.fits)
        with self.loop(2, buffers) as buffer:
            value = self.item(state, self.minus(buffer, 2))
            self.emit_check(value, buffer)
            with self.if_then(self.compare("!=", self.number(value), 0)):
                self.external("PyList_Append", I32, self.held, value)
        with self.loop(0, self.words[_Job.PINNED]) as pinned:
            value = self.item(state, self.add(pinned, self.minus(buffers, 2)))
            index = self.multiply_add(pinned, 2, self.multiply_add(buffers, _NOTES, 1))
            self.expect(self.number(value), index)
            is_codes = self.compare("<", pinned, self.words[_Job.CODES])
            with self.if_then(self.and_(is_codes, self.compare("!=", self.get(self.fits, I8), 0))):
                name = self.inttoptr(I64(id(private.VERSION)), POINTER)
                version = self.external("PyObject_GetAttr", POINTER, value, name)
                self.expect(self.external("PyLong_AsLongLong", I64, version), self.plus(index, 1))
                self.external("Py_DecRef", ir.VoidType(), version)

    def item(self, state: Register, name: Register) -> Register:
        """The value under a name, or null if there is none or the state is not a dictionary."""
        key = self.get(self.words[_Job.NAMES], POINTER, name)
        return self.external("PyDict_GetItem", POINTER, state, key)

    def expect(self, value: Register, index: Register) -> None:
        with self.if_then(self.not_(self.is_as_noted(value, self.notes, index, self.takes))):
            self.put(I8(0), self.fits)

    def emit_check(self, tensor: Register, buffer: Register) -> None:
        notes = self.at(self.notes, I64, self.multiply_add(buffer, _NOTES, 1))
        address = self.at(self.row, I64, self.plus(buffer, len(HEADER)))
        self.call(self.check, [tensor, notes, self.takes, address, self.fits])
