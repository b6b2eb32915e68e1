"""The fused back end for sparse gradients: the usual kernel, on the rows that a gradient lists."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from wolfling._compat.tensors import sparse_rows
from wolfling.engine.addresses import AddressTable, buffers_of
from wolfling.engine.bucket import Arguments, Mask, Outputs, form_of, is_plain
from wolfling.engine.cpu.emitter import Job
from wolfling.engine.cpu.launch import Launch
from wolfling.engine.cpu.worker import Worker
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.in_torch.rows import RowsBucket, factor_on_gradient
from wolfling.jit.builder import F64, I64, LANES, Register
from wolfling.methods import stages
from wolfling.methods.base import Stage

_ROWS, _VALUES, _ROW_COUNT, _WIDTH = map(int, (Job.ROWS, Job.VALUES, Job.ROW_COUNT, Job.WIDTH))
_ROWS_AHEAD = 8  # No hardware prefetcher can foresee the next row.
_MOST_PREFETCHED = 128  # Further along a row, it can.


class RowsWorker(Worker):
    """Takes the listed rows in order and on one thread, so a row may be listed twice."""

    is_serial = True
    prefetches = False

    def emit_tensor(self, begin: Register, end: Register) -> None:
        rows, count, width = (self.words[word] for word in (Job.ROWS, Job.ROW_COUNT, Job.WIDTH))
        self.scalars = {key: self.get(self.scalar(key), F64) for key in self.layout.scalars}
        self.totals, self.finds = {}, {}
        fields = [name for name in dict.fromkeys(self.sweep.loads.values()) if name != "grad"]
        height = self.udiv(self.word("count", I64), width)

        def start_of(name: str, row: Register) -> Register:
            base = self.words[Job.VALUES] if name == "grad" else self.word(name)
            return self.at(base, self.element(name), self.mul(row, width))

        with self.loop(0, count) as turn:
            later = self.minimum(self.plus(turn, _ROWS_AHEAD), self.minus(count, 1))
            with self.loop(0, self.minimum(width, _MOST_PREFETCHED), LANES) as index:
                for name in fields:
                    start = start_of(name, self.get(rows, I64, later))
                    self.prefetch(self.at(start, self.element(name), index), write=True)
            row = self.get(rows, I64, turn)
            with self.if_then(self.icmp_unsigned("<", row, height), likely=True):
                self.addresses = {name: start_of(name, row) for name in fields}
                self.addresses["grad"] = start_of("grad", turn)
                self.each_vector(I64(0), width, partial(self.emit_entries, {}))


class FusedRowsBucket(RowsBucket):
    """Takes one contiguous CPU tensor in full precision. Only its update is compiled."""

    name = "fused"

    def __init__(self, entries: list[Entry], key: Any) -> None:
        super().__init__(entries, key)
        (entry,) = entries
        *_, self.form, buffers = key
        self.table = AddressTable(entries, buffers)
        self.launch = Launch(stages.update, self.table, RowsWorker)
        self.launch.job[_WIDTH] = entry.count // len(entry.param)
        self.is_linear = factor_on_gradient(entry.step.programs[stages.update]) is not None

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
        self, phase: Stage, tensors: StepTensors, among: Mask | None, arguments: Arguments
    ) -> Outputs:
        if phase is not stages.update:
            return super().run(phase, tensors, among, arguments)
        if (grad := tensors.grads[self.entries[0].position]) is None:
            return {}
        rows, values = sparse_rows(grad if self.is_linear else grad.coalesce())
        job = self.launch.job
        job[_ROWS], job[_VALUES], job[_ROW_COUNT] = rows.data_ptr(), values.data_ptr(), rows.numel()
        return self.launch.run(tensors, among, arguments)


def _without_sparse(tensors: StepTensors) -> StepTensors:
    """Let each weight stand in for its gradient, as the checks know only strided tensors."""
    return StepTensors(tensors.params, tensors.params, tensors.states, tensors.held)
