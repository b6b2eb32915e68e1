"""Rewrites of a graph's steps, and the plan of their memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from wolfling.export.arrays import Array, Buffer, Lookup, Role, View
from wolfling.export.graph import MAX_DEPTH
from wolfling.export.sizes import hint, product, same
from wolfling.export.steps import Repeat, Step, Store, each_kernel


def without_unused(steps: Sequence[Step]) -> list[Step]:
    """Drop the steps whose results nothing reads."""
    needed: set[Buffer | None] = set()
    kept = []
    for step in reversed(steps):
        kernels = list(each_kernel([step]))
        written = [kernel.target.buffer for kernel in kernels]
        if any(buffer and (buffer in needed or buffer.role is Role.OUTPUT) for buffer in written):
            kept.append(step)
            needed.update(view.buffer for kernel in kernels for view in kernel.reads())
    return kept[::-1]


def fused(steps: Sequence[Step]) -> list[Step]:
    """Merge each store into the one step that reads it, entry by entry.

    That is how a bias, a norm, an activation and a residual become the ending of a product.
    """
    users: dict[Buffer | None, set[Step]] = defaultdict(set)
    for kernel in each_kernel(steps):
        for view in (kernel.target, *kernel.reads()):
            users[view.buffer].add(kernel)

    def fuse_among(steps: Sequence[Step]) -> list[Step]:
        kept, later = [], set(steps)
        for step in steps:
            later.remove(step)
            if isinstance(step, Repeat):
                step.steps = fuse_among(step.steps)
            elif isinstance(step, Store) and len(others := users[step.target.buffer] - {step}) == 1:
                (reader,) = others
                if reader in later and isinstance(reader, Store) and _absorb(reader, step):
                    for view in step.reads():
                        users[view.buffer] = users[view.buffer] - {step} | {reader}
                    continue
            kept.append(step)
        return kept

    return fuse_among(steps)


def _absorb(reader: Store, writer: Store) -> bool:
    """Let `reader` compute what `writer` stores, if it can. Return whether it now does."""
    written, buffer = writer.target, writer.target.buffer
    assert buffer
    if buffer.role is not Role.TEMPORARY or not same(product(written.shape), buffer.count):
        return False
    if reader.shift or writer.shift or reader.aggregate or reader.target.buffer is buffer:
        return False
    tables = [part.operands[0] for part in reader.value.parts() if isinstance(part, Lookup)]
    reads = {view for view in reader.reads() if view.buffer is buffer}
    if len(reads) > 1 or reads & set(tables) or reader.value.depth + writer.value.depth > MAX_DEPTH:
        return False
    (read,) = reads
    if not same(product(read.shape), buffer.count):
        return False
    target, value = (_aligned(array, read, written) for array in (reader.target, reader.value))
    if not isinstance(target, View) or value is None or _aligned(read, read, written) != written:
        return False
    if writer.aggregate and written.rank and not target.is_contiguous_along(written.order()[-1]):
        return False  # The kernel stores vectors along that dimension.
    reader.target = target
    reader.value = value.rewritten(lambda v: writer.value if v == written else v, written.shape)
    return True


def _aligned(array: Array, read: View, written: View) -> Array | None:
    """Index an array of the shape of `read` as `written` is, if both cover the same memory."""
    order = written.order()
    flat = array.pick(read.order()).reshaped(tuple(written.shape[dim] for dim in order))
    return flat and flat.pick([order.index(dim) for dim in range(written.rank)])


@dataclass(eq=False)
class Slot:
    """A part of the workspace, which some buffers use in turn. It is as large as the largest."""

    buffers: list[Buffer] = field(default_factory=list)
    free_from: int = 0

    @property
    def typical_bytes(self) -> int:
        return max(hint(buffer.bytes) for buffer in self.buffers)


def plan_workspace(steps: Sequence[Step]) -> list[Slot]:
    """Give each temporary buffer the free slot whose size suits it best. Scratch has its own."""
    scratch = Slot()
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, step in enumerate(steps):
        for kernel in each_kernel([step]):
            for view in (kernel.target, *kernel.reads()):
                if view.buffer and view.buffer.role is Role.TEMPORARY:
                    first.setdefault(view.buffer, number)
                    last[view.buffer] = number
                elif view.buffer and view.buffer.role is Role.SCRATCH:
                    scratch.buffers.append(view.buffer)
    slots: list[Slot] = []
    for buffer, start in first.items():
        size = hint(buffer.bytes)
        free = [slot for slot in slots if slot.free_from <= start]
        if not free:
            slots.append(Slot())
        slot = min(free, key=lambda slot: abs(slot.typical_bytes - size), default=slots[-1])
        slot.buffers.append(buffer)
        slot.free_from = last[buffer] + 1
    return [*slots, scratch] if scratch.buffers else slots
