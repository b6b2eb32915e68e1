"""Tensors that are spread over processes, as FSDP2's are.

Each function also takes an ordinary tensor, as the case of one process. Those that move data
must be called by every process of the mesh.
"""

import sys
from typing import Any

from torch import Tensor


def is_sharded(value: object) -> bool:
    # The module takes long to import, and until it is imported there is no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(value: Any) -> Any:
    """Return the part that this process holds, which shares its memory."""
    return value._local_tensor if is_sharded(value) else value


def placed_alike(one: Any, other: Any) -> bool:
    """Tell whether this process holds the same entries of two tensors of one shape."""
    if is_sharded(one) and is_sharded(other):
        return (one.device_mesh, one.placements) == (other.device_mesh, other.placements)
    return is_sharded(one) == is_sharded(other)


def gather(value: Any) -> Any:
    """Return the whole tensor, in every process."""
    return value.full_tensor() if is_sharded(value) else value


def part_of(value: Any, like: Any) -> Tensor:
    """Return the entries of `value` that this process holds of `like`."""
    if placed_alike(value, like):
        return local(value)
    if not is_sharded(like):
        return gather(value)
    from torch.distributed.tensor import distribute_tensor

    whole = gather(value)
    return local(distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None))


def spread(part: Tensor, like: Any) -> Tensor:
    """Undo `local`: return the tensor, placed as `like` is, of which `part` is this process's."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(part, mesh, placements, shape=like.shape, stride=like.stride())


def total(part: Tensor, like: Any) -> Tensor:
    """Add up one number from each distinct part of `like`."""
    from torch.distributed.tensor import DTensor, Partial

    placements = [one if one.is_replicate() else Partial() for one in like.placements]
    return DTensor.from_local(part, like.device_mesh, placements).full_tensor()
