"""A kernel's one argument, and the code with which a kernel reads the tables that it points to."""

import ctypes
from ctypes import c_int64, c_void_p
from types import SimpleNamespace
from typing import Any

import torch
from llvmlite import ir

from wolfling.engine.layout import Layout
from wolfling.jit.function import Function
from wolfling.jit.values import F16, F32, F64, I8, I16, I64, POINTER, Value
from wolfling.ops.graph import Node

LANES = 16
"""The entries in a vector. It is the same on every processor, and so are the sums over lanes."""

ELEMENTS = {
    torch.float64: F64,
    torch.float32: F32,
    torch.float16: F16,
    torch.bfloat16: I16,
    torch.int8: I8,
}


class KernelArgs(ctypes.Structure):
    """What every function of a kernel is given. `Layout` describes the first four tables."""

    _fields_ = (
        ("addresses", c_void_p),
        ("temporaries", c_void_p),
        ("scalars", c_void_p),
        ("partials", c_void_p),
        ("chosen", c_void_p),  # A byte for each tensor: whether it takes part.
        ("first", c_int64),  # The tensors from this one
        ("stop", c_int64),  # to before this one.
        ("grain", c_int64),  # As `threads.grain`.
        # For `ops.collect`: an int64 count, then each entry's tensor, index and value as float64.
        ("collected", c_void_p),
        ("capacity", c_int64),
        # For a sparse gradient: the rows that it lists, and their values.
        ("rows", c_void_p),
        ("values", c_void_p),
        ("row_count", c_int64),
        ("row_width", c_int64),
    )


def load_fields(f: Function, pointer: Value, structure: type[ctypes.Structure]) -> SimpleNamespace:
    """Load a structure of pointers and int64 numbers, each under its name."""
    kinds = {name: POINTER if kind is c_void_p else I64 for name, kind, *_ in structure._fields_}
    return SimpleNamespace(
        **{name: f.get(pointer, kinds[name], word) for word, name in enumerate(kinds)}
    )


class Tables:
    """One tensor's row in each table, as a function that is being written sees them."""

    def __init__(self, f: Function, layout: Layout, args: SimpleNamespace, tensor: Value) -> None:
        self.f, self.layout, self.args, self.tensor = f, layout, args, tensor

    def address(self, buffer: str) -> Value:
        if buffer in self.layout.temporaries:
            cell = self._cell(self.args.temporaries, self.tensor, self.layout.temporaries, buffer)
        else:
            cell = self._cell(self.args.addresses, self.tensor, self.layout.addresses, buffer)
        return self.f.get(cell, POINTER)

    def header(self, column: str) -> Value:
        """Load one of the integers that `layout.HEADER` names."""
        cell = self._cell(self.args.addresses, self.tensor, self.layout.addresses, column)
        return self.f.get(cell, I64)

    def scalar(self, column: Node | str) -> Value:
        return self.f.get(self._scalar(column), F64)

    def set_scalar(self, column: Node | str, value: Value) -> None:
        self.f.put(value.to(F64), self._scalar(column))

    def partial(self, chunk: Value, reduction: Node, part: int) -> Value:
        """Point to a chunk's share in a reduction."""
        row = self.header("first chunk") + chunk
        return self._cell(self.args.partials, row, self.layout.partials, (reduction, part))

    def element(self, buffer: str) -> ir.Type:
        return ELEMENTS[self.layout.dtypes[buffer]]

    def _scalar(self, column: Node | str) -> Value:
        return self._cell(self.args.scalars, self.tensor, self.layout.scalars, column)

    def _cell(self, table: Value, row: Value, columns: dict[Any, int], key: Any) -> Value:
        return self.f.at(table, I64, row * len(columns) + columns[key])
