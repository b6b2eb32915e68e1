"""Binds a kernel to the addresses of many tensors, and runs its passes."""

import ctypes
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from wolfling import ops
from wolfling.engine import shards, storage
from wolfling.engine.cpu import select
from wolfling.engine.cpu.kernel import Kernel, compile_program
from wolfling.engine.cpu.tables import Job
from wolfling.engine.layout import CHUNK
from wolfling.engine.member import Member
from wolfling.engine.passes import result
from wolfling.engine.program import Program
from wolfling.jit import compiler, threads

_BATCH = 1 << 20
"""A program of several passes takes about this many weights at a time, so they stay in cache."""


def can_address(member: Member, device: str) -> bool:
    """Whether the weights and gradient are plain numbers on a device, in one dense layout."""
    param, grad = shards.local(member.param), shards.local(member.grad)
    state = (shards.local(member.state[name]) for name in member.program.places)
    return (
        shards.placed_alike(member.param, member.grad)
        and param.device.type == device
        and all(map(_is_plain, (param, grad, *state)))
        and param.dtype == grad.dtype
        and storage.is_dense(param)
        and storage.same_layout(param, grad)
    )


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
    )


class Launch:
    """One program, ready to run on tensors that it can address."""

    name = "fused"

    @staticmethod
    def takes(member: Member) -> bool:
        return (
            (member.program.separable or not member.is_sharded)
            and (member.program.dtype != torch.float16 or compiler.converts_float16())
            and can_address(member, "cpu")
        )

    def __init__(self, program: Program, members: list[Member]) -> None:
        kernel = compile_program(program)
        self.options = (ctypes.c_double * len(program.recipe.variables))()
        self.batches = [_Batch(kernel, part, self.options) for part in _batches(program, members)]
        self.scratch = [place for place in kernel.layout.places if place.startswith("scratch")]
        self.dtype = kernel.layout.working

    def run(self, grads: np.ndarray, values: list[Any]) -> None:
        """Step every tensor, given the address of each gradient and the recipe's variables."""
        self.options[:] = values
        scratch = {}
        if self.scratch:
            longest = max(batch.job[Job.ENTRIES] for batch in self.batches)
            scratch = {
                p: torch.empty(longest, dtype=self.dtype, device="cpu") for p in self.scratch
            }
        start = 0
        for batch in self.batches:
            batch.run(grads[start : (start := start + len(batch.members))], scratch)

    def answers(self) -> list[float]:
        """What the program returned for each tensor in the last run."""
        layout = self.batches[0].layout
        column = layout.scalars[layout.program.answer]
        return [answer for batch in self.batches for answer in batch.scalars[:, column].tolist()]


def _batches(program: Program, members: list[Member]) -> Iterator[list[Member]]:
    batch: list[Member] = []
    size, most = 0, float("inf") if program.separable else _BATCH
    for member in members:
        if batch and size + member.weight.numel() > most:
            yield batch
            batch, size = [], 0
        batch.append(member)
        size += member.weight.numel()
    yield batch


class _Batch:
    """The tables of one kernel call."""

    def __init__(self, kernel: Kernel, members: list[Member], options: Any) -> None:
        self.kernel, self.members = kernel, members
        self.layout = layout = kernel.layout
        counts = np.array([member.weight.numel() for member in members])
        chunks = -(-counts // CHUNK)
        self.table = np.zeros((len(layout.rows), len(members)), np.int64)
        self.rows = dict(zip(layout.rows, self.table, strict=True))
        self.rows["count"][:] = counts
        self.rows["first entry"][:] = counts.cumsum() - counts
        self.rows["first chunk"][:] = chunks.cumsum() - chunks
        self.rows["weight"][:] = [member.weight.data_ptr() for member in members]
        for place in layout.program.places:
            self.rows[place][:] = [shards.local(m.state[place]).data_ptr() for m in members]
        self.scalars = np.zeros((len(members), len(layout.scalars)))
        self.partials = np.zeros((chunks.sum(), len(layout.partials)))
        addresses = (array.ctypes.data for array in (self.table, self.scalars, self.partials))
        words = *addresses, ctypes.addressof(options), len(members), counts.sum(), 0
        self.job = (ctypes.c_int64 * len(Job))(*words)

    def run(self, grads: np.ndarray, scratch: dict[str, Tensor]) -> None:
        self.rows["grad"][:] = grads
        self.job[Job.GRAIN] = threads.grain
        for place, memory in scratch.items():
            self.rows[place][:] = memory.data_ptr() + memory.itemsize * self.rows["first entry"]
        results = []  # Later passes read these by address.
        for function, sweep in zip(self.kernel.functions, self.layout.passes, strict=True):
            function(self.job)
            for call, places in sweep.calls:
                results += [self.call(call, places, i, scratch) for i in range(len(self.members))]

    def call(
        self, call: Node, places: dict[Node, str], index: int, scratch: dict[str, Tensor]
    ) -> Tensor | None:
        """Run torch code on one tensor between two passes, and hand its result to the kernel."""
        member, scalars = self.members[index], self.scalars[index]
        weight = member.weight

        def argument(node: Any) -> Any:
            if not isinstance(node, Node):
                return node
            if node.target == "warm_start":
                return member.state.get("warm_start")
            if node not in places:
                return float(scalars[self.layout.scalars[node]])
            if (place := places[node]) in scratch:
                start = int(self.rows["first entry"][index])
                return scratch[place].as_strided(weight.shape, weight.stride(), start)
            return weight if place == "weight" else storage.real(member.state[place])

        args = list(map(argument, call.args))
        if call.target is ops.cut:
            answer = select.cut(*args)
            for user in call.users:
                scalars[self.layout.scalars[user]] = answer[cast(int, user.args[1])]
            return None
        assert callable(call.target)
        tensor = call.target(*args)
        if not (
            _is_plain(tensor)
            and tensor.is_cpu
            and (tensor.dtype, tensor.shape) == (self.layout.working, weight.shape)
            and storage.same_layout(tensor, weight)
        ):
            tensor = torch.empty_like(weight, dtype=self.layout.working).copy_(tensor)
        self.rows[result(call)][index] = tensor.data_ptr()
        return tensor
