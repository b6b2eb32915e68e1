"""The fused back end for sparse gradients: the usual kernel, on the rows that a gradient lists."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from wolfling._compat.tensors import sparse_rows
from wolfling.engine.bucket import Arguments, Mask, Outputs, form_of, is_plain
from wolfling.engine.cpu.addresses import AddressTable, buffers_of
from wolfling.engine.cpu.launch import Launch
from wolfling.engine.cpu.tables import LANES
from wolfling.engine.cpu.worker import Worker
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.in_torch.rows import RowsBucket, factor_on_gradient
from wolfling.jit.values import I64, Value, minimum
from wolfling.methods import phases
from wolfling.methods.base import Phase

_ROWS_AHEAD = 8  # No hardware prefetcher can foresee the next row.
_MOST_PREFETCHED = 128  # Further along a row, it can.


class RowsWorker(Worker):
    """Takes the listed rows in order and on one thread, so a row may be listed twice."""

    is_serial = True
    prefetches = False

    def write_tensor(self, begin: Value, end: Value) -> None:
        f, tables, args = self.f, self.tables, self.tables.args
        buffers = dict.fromkeys(self.layout.passes[0].loads.values())
        fields = [name for name in buffers if name != "grad"]
        scalars, height = self.load_scalars(), tables.header("count") // args.row_width

        def start_of(name: str, row: Value) -> Value:
            base = args.values if name == "grad" else tables.address(name)
            return f.at(base, tables.element(name), row * args.row_width)

        with f.loop(0, args.row_count) as turn:
            later = f.get(args.rows, I64, minimum(turn + _ROWS_AHEAD, args.row_count - 1))
            starts = {name: start_of(name, later) for name in fields}
            with f.loop(0, minimum(args.row_width, _MOST_PREFETCHED), LANES) as index:
                for name, start in starts.items():
                    f.prefetch(f.at(start, tables.element(name), index), write=True)
            row = f.get(args.rows, I64, turn)
            with f.if_then((row >= 0) & (row < height), likely=True):
                self.addresses = {name: start_of(name, row) for name in fields}
                self.addresses["grad"] = start_of("grad", turn)
                write_vector = partial(self.write_vector, self.body.stores, scalars)
                f.each_vector(0, args.row_width, LANES, write_vector)


class FusedRowsBucket(RowsBucket):
    """Takes one contiguous CPU tensor in full precision. Only its update is compiled."""

    name = "fused"

    def __init__(self, entries: list[Entry], key: Any) -> None:
        super().__init__(entries, key)
        (entry,) = entries
        *_, self.form, buffers = key
        self.table = AddressTable(entries, buffers)
        self.launch = Launch(phases.update, self.table, RowsWorker)
        self.launch.frame.args.row_width = entry.count // len(entry.param)
        self.is_linear = factor_on_gradient(entry.step.programs[phases.update]) is not None

    @staticmethod
    def takes(entry: Entry, tensors: StepTensors) -> bool:
        param = entry.param
        return (
            RowsBucket.takes(entry, tensors)
            and not entry.step.formats
            and param.is_cpu
            and param.is_contiguous()
            and entry.count > 0
            and is_plain(entry, _without_sparse(tensors))
        )

    @staticmethod
    def key(entry: Entry, tensors: StepTensors) -> Hashable:
        return entry.position, form_of(tensors.grads[entry.position]), buffers_of(entry, tensors)

    def bind(self, tensors: StepTensors) -> list[Entry]:
        grad = tensors.grads[self.entries[0].position]
        if grad is not None and form_of(grad) != self.form:
            return self.entries
        return self.table.bind(_without_sparse(tensors))

    def run(
        self, phase: Phase, tensors: StepTensors, among: Mask | None, arguments: Arguments
    ) -> Outputs:
        if phase is not phases.update:
            return super().run(phase, tensors, among, arguments)
        if (grad := tensors.grads[self.entries[0].position]) is None:
            return {}
        rows, values = sparse_rows(grad if self.is_linear else grad.coalesce())
        args = self.launch.frame.args
        args.rows, args.values, args.row_count = rows.data_ptr(), values.data_ptr(), rows.numel()
        return self.launch.run(tensors, among, arguments)


def _without_sparse(tensors: StepTensors) -> StepTensors:
    """Let each weight stand in for its gradient, as the checks know only strided tensors."""
    return StepTensors(tensors.params, tensors.params, tensors.states, tensors.held)
