"""Confirms that many tensors are as they were checked, and reads their addresses, in one call.

It does in machine code what `bucket.is_unchanged` does. Even the leanest check in Python, of
shapes, strides and storage sizes, would double the step of a model of small tensors.

A tensor's fingerprint is its Python type, its dispatch keys, and a hash of its dtype, device, sizes
and strides. The first two are read from the objects' memory. torch's stable C interface gives the
others, and is only asked once the first two have matched. The first call records the fingerprints,
and the later ones compare.
"""

import ctypes
import warnings
from array import array
from ctypes import c_int64, c_void_p, py_object
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from wolfling import jit
from wolfling._compat import tensors as private
from wolfling.engine.bucket import Mask
from wolfling.engine.cpu.tables import load_fields
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.layout import HEADER, Buffers
from wolfling.jit import compiler, switches, threads
from wolfling.jit.function import Function
from wolfling.jit.values import I1, I8, I32, I64, POINTER, VOID, Operand, Value, where

# An entry's fingerprint is an array of int64. The first tells that it has yet to be recorded.
# These words follow for each buffer, and then an identity and a version for each pinned object.
_TYPE, _KEYS, _HASH, _ITEM_SIZE = range(4)
_WORDS_A_BUFFER, _WORDS_A_PIN = 4, 2

_HASH_FACTOR = 0x2545F4914F6CDD1D


class _Args(ctypes.Structure):
    _fields_ = (
        ("table", c_void_p),
        ("positions", c_void_p),
        ("has_grad", c_void_p),
        ("changed", c_void_p),  # Receives the rows of the entries that have changed.
        ("names", c_void_p),  # Python's strings: the state's buffers, and then what is pinned.
        ("entries", c_int64),
        ("buffers", c_int64),  # The weights, the gradient and the state's.
        ("pinned", c_int64),  # The objects in the state that must stay the very same.
        ("codes", c_int64),  # The first of those, which must not be edited either.
        ("steps_idle", c_int64),
        ("changes", c_int64),  # Receives the number of entries that have changed,
        ("has_moved", c_int64),  # and whether some weights have a new address.
    )


@cache
def available() -> bool:
    """Whether this torch and Python are as the guard expects. If not, the first call warns."""
    if not jit.shortcuts():
        return False
    try:
        _compile()
    except (AttributeError, LookupError) as error:
        # Without torch's library there is no thread pool either, and that warning has said so.
        if threads.have_pool() or "threads" in switches.disabled():
            warnings.warn(
                "wolfling checks each tensor in Python, which slows the steps of small tensors, as "
                f"this build of torch is not as it expects ({error}). Set "
                "WOLFLING_DISABLE=internals to silence this warning.",
                RuntimeWarning,
                stacklevel=2,
            )
        return False
    return True


class Guard:
    """Fills in the addresses of one table, and `has_grad`."""

    def __init__(
        self, entries: list[Entry], buffers: Buffers, table: NDArray[np.int64], has_grad: Mask
    ) -> None:
        step = entries[0].step
        pinned = [*step.codes, *step.metadata]
        blank = array(
            "q", [1] + [0] * (_WORDS_A_BUFFER * len(buffers) + _WORDS_A_PIN * len(pinned))
        )
        for entry in entries:
            if entry.fingerprint is None:
                entry.fingerprint = blank[:]
        self._fingerprints = [entry.fingerprint for entry in entries]
        table[:, HEADER.index("fingerprint")] = [one.buffer_info()[0] for one in self._fingerprints]

        self._entries, self._changed = entries, np.zeros(len(entries), np.int64)
        self._names = [name for name, _ in buffers[2:]] + pinned
        names = np.array([id(name) for name in self._names], np.int64)
        positions = np.array([entry.position for entry in entries], np.int64)
        self._arrays = table, positions, has_grad, self._changed, names
        self._args = _Args(
            *(one.ctypes.data for one in self._arrays),
            entries=len(entries),
            buffers=len(buffers),
            pinned=len(pinned),
            codes=len(step.codes),
            steps_idle=entries[0].steps_idle,
        )
        self._function, self._pointer = _compile(), ctypes.addressof(self._args)

    def read(self, tensors: StepTensors) -> tuple[list[Entry], bool]:
        """Return the entries that have changed, and whether some weights have a new address."""
        self._function(tensors.params, tensors.grads, tensors.states, tensors.held, self._pointer)
        count, has_moved = self._args.changes, bool(self._args.has_moved)
        return [self._entries[row] for row in self._changed[:count]] if count else [], has_moved


@cache
def _compile() -> Any:
    module = ir.Module()
    _write_read(module, _write_check_entry(module, _write_check_tensor(module)))
    types = [py_object] * 4 + [c_void_p]
    return compiler.Compiled(module, light=True).function(
        "read", *types, convention=ctypes.PYFUNCTYPE
    )


def _write_read(module: ir.Module, check_entry: Function) -> None:
    """`read(params, grads, states, held, args)`: check each entry that this step has work for."""
    f = Function(module, "read", *[POINTER] * 5)
    *lists, held, pointer = f.args
    args, changes, has_moved = load_fields(f, pointer, _Args), f.variable(0), f.variable(0)
    with f.loop(0, args.entries) as number:
        position = f.get(args.positions, I64, number)
        param, grad, state = (f.external("PyList_GetItem", POINTER, x, position) for x in lists)
        f.put(_is_given(grad).to(I8), args.has_grad, number)

        row = f.at(args.table, I64, number * (len(HEADER) + args.buffers))
        fingerprint = f.get(row, POINTER, HEADER.index("fingerprint"))
        addresses, is_new = f.at(row, I64, len(HEADER)), f.get(fingerprint, I64) != 0
        with f.if_then(_is_given(grad) | (args.steps_idle != 0) | is_new):
            f.put(f.convert(0, I64), fingerprint)
            words, before = f.at(fingerprint, I64, 1), f.get(addresses, I64)
            fits = f.call(check_entry, param, grad, state, held, pointer, addresses, words, is_new)
            has_moved.value |= f.get(addresses, I64) != before
            with f.if_then(~fits, likely=False):
                f.put(number, args.changed, changes.value)
                changes.value += 1
    f.put(changes.value, f.at(pointer, I8, _Args.changes.offset))
    f.put(has_moved.value, f.at(pointer, I8, _Args.has_moved.offset))
    f.finish()


def _write_check_entry(module: ir.Module, check_tensor: Function) -> Function:
    """Tell whether a parameter, its gradient and its state all match their fingerprint."""
    f = Function(module, "check_entry", *[POINTER] * 7, I1, returns=I1)
    param, grad, state, held, pointer, addresses, words, is_new = f.args
    args = load_fields(f, pointer, _Args)

    def check_buffer(tensor: Value, buffer: Operand) -> None:
        own = f.at(words, I64, buffer * _WORDS_A_BUFFER)
        _require(f, f.call(check_tensor, tensor, f.at(addresses, I64, buffer), own, is_new))

    _require(f, _is_given(state))
    check_buffer(param, 0)
    with f.if_then(_is_given(grad)):
        check_buffer(grad, 1)
    with f.loop(2, args.buffers) as buffer:
        tensor = _look_up(f, args, state, buffer - 2)
        check_buffer(tensor, buffer)
        f.external("PyList_Append", I32, held, tensor)

    with f.loop(0, args.pinned) as pin:
        value = _look_up(f, args, state, args.buffers - 2 + pin)
        own = f.at(words, I64, args.buffers * _WORDS_A_BUFFER + pin * _WORDS_A_PIN)
        _expect(f, value.to(I64), own, is_new)
        with f.if_then(pin < args.codes):
            _expect(f, _version(f, value), f.at(own, I64, 1), is_new)
    return f.finish(True, internal=True)


def _write_check_tensor(module: ir.Module) -> Function:
    """Tell whether a tensor matches its fingerprint and has its memory, and give its address."""
    f = Function(module, "check_tensor", POINTER, POINTER, POINTER, I1, returns=I1)
    tensor, address, words, is_new = f.args
    offsets = private.tensor_offsets()
    handle = f.at(tensor, I8, offsets.handle)

    def ask(field: str, kind: ir.Type = I64) -> Value:
        answer = f.array(kind)
        _require(f, f.external(f"aoti_torch_get_{field}", I32, handle, answer) == 0)
        return f.get(answer, kind)

    def expect(value: Value, word: int) -> None:
        _expect(f, value, f.at(words, I64, word), is_new)

    expect(f.get(f.at(tensor, I8, offsets.type), I64), _TYPE)
    expect(f.get(f.at(f.get(handle, POINTER), I8, offsets.keys), I64), _KEYS)

    dims, dtype = ask("dim"), ask("dtype", I32)
    digest = f.variable(_mixed(dims, dtype, ask("device_index", I32)))
    last = f.variable(ask("storage_offset"))  # Becomes the index of the last entry in the storage.
    sizes, strides = ask("sizes", POINTER), ask("strides", POINTER)
    with f.loop(0, dims) as dim:
        size = f.get(sizes, I64, dim)
        stride = where(size > 1, f.get(strides, I64, dim), 0)
        last.value += (size - 1) * stride
        digest.value = _mixed(digest.value, size, stride)
    expect(digest.value, _HASH)

    with f.if_then(is_new, likely=False):
        item_size = f.external("aoti_torch_dtype_element_size", I64, dtype)
        f.put(where(ask("numel") == 0, 0, item_size), words, _ITEM_SIZE)
    _require(f, (last.value + 1) * f.get(words, I64, _ITEM_SIZE) <= ask("storage_size"))
    f.put(ask("data_ptr"), address)
    return f.finish(True, internal=True)


def _require(f: Function, condition: Value) -> None:
    """Return False unless the condition holds."""
    with f.if_then(~condition, likely=False):
        f.leave(False)


def _expect(f: Function, value: Value, word: Value, is_new: Value) -> None:
    """Record a word of a new fingerprint, or else require that it is as recorded."""
    recorded = where(is_new, value, f.get(word, I64))
    f.put(recorded, word)
    _require(f, value == recorded)


def _look_up(f: Function, args: SimpleNamespace, state: Value, name: Value) -> Value:
    value = f.external("PyDict_GetItem", POINTER, state, f.get(args.names, POINTER, name))
    _require(f, value.to(I64) != 0)
    return value


def _version(f: Function, tensor: Value) -> Value:
    name = f.convert(id(private.VERSION), I64).to(POINTER)
    number = f.external("PyObject_GetAttr", POINTER, tensor, name)
    version = f.external("PyLong_AsLongLong", I64, number)
    f.external("Py_DecRef", VOID, number)
    return version


def _is_given(value: Value) -> Value:
    return value.to(I64) != id(None)


def _mixed(digest: Value, *words: Value) -> Value:
    for word in words:
        digest = (digest ^ word) * _HASH_FACTOR
        digest ^= (digest >> 32) & 0xFFFFFFFF
    return digest
