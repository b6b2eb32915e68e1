"""Which back end takes a tensor: the fastest of those that the group allows and that can."""

from functools import cache

from wolfling import jit
from wolfling.engine.bucket import Bucket
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.in_torch.batched import BatchedBucket
from wolfling.engine.in_torch.eager import EagerBucket
from wolfling.engine.in_torch.rows import RowsBucket


def choose(entry: Entry, tensors: StepTensors) -> type[Bucket]:
    return next(one for one in _allowed(entry.settings.backend) if one.takes(entry, tensors))


@cache
def _allowed(backend: str) -> list[type[Bucket]]:
    if backend == "eager":
        return [EagerBucket]
    if backend == "torch" or not jit.available():
        return [RowsBucket, BatchedBucket, EagerBucket]
    from wolfling.engine.cpu.bucket import FusedBucket
    from wolfling.engine.cpu.rows import FusedRowsBucket
    from wolfling.engine.gpu.bucket import TritonBucket

    compiled = [TritonBucket, FusedBucket] if backend == "triton" else [FusedBucket]
    return [FusedRowsBucket, RowsBucket, *compiled, BatchedBucket, EagerBucket]
