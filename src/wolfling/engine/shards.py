"""Tensors that are spread over processes, as FSDP2's are.

Each function also takes an ordinary tensor, as the case of one process. Those that move data
must be called by every process of the mesh.
"""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from wolfling._compat import tensors as private


def is_sharded(value: object) -> bool:
    if type(value) in (Tensor, Parameter):
        return False
    # The module takes long to import, and until it is imported there is no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(value: Any) -> Any:
    """Return the part that this process holds, which shares its memory."""
    return private.local_tensor(value) if is_sharded(value) else value


def placement(value: Any) -> Any:
    """Return what tells which entries this process holds, or None if it holds them all."""
    return (value.device_mesh, value.placements) if is_sharded(value) else None


def placed_alike(one: Any, other: Any) -> bool:
    """Tell whether this process holds the same entries of two tensors of one shape."""
    return bool(placement(one) == placement(other))


def gather(value: Any) -> Any:
    """Return the unsharded tensor, in every process."""
    return value.full_tensor() if is_sharded(value) else value


def part_of(value: Any, like: Any) -> Tensor:
    """Return the entries of `value` that this process holds of `like`."""
    if placed_alike(value, like):
        return local(value)
    if not is_sharded(like):
        return gather(value)
    from torch.distributed.tensor import distribute_tensor

    full = gather(value)
    return local(distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None))


def spread(part: Tensor, like: Any) -> Tensor:
    """Undo `local`: return the tensor, placed as `like` is, of which `part` is this process's."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(part, mesh, placements, shape=like.shape, stride=like.stride())


def total(part: Tensor, like: Any) -> Tensor:
    """Add up the numbers from each distinct part of `like`."""
    from torch.distributed.tensor import DTensor, Partial

    placements = [one if one.is_replicate() else Partial() for one in like.placements]
    return DTensor.from_local(part, like.device_mesh, placements).full_tensor()


def from_each_part(item: Any, like: Any) -> list[Any]:
    """List what the process that holds each distinct part of `like` gives, in their order."""
    items = [item]
    for dim in reversed(range(like.device_mesh.ndim)):
        if not like.placements[dim].is_replicate():
            lists: list[Any] = [None] * like.device_mesh.size(dim)
            dist.all_gather_object(lists, items, group=like.device_mesh.get_group(dim))
            items = [one for some in lists for one in some]
    return items
