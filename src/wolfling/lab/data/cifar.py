"""CIFAR-10, in its binary version."""

import torch
from torch import Tensor

from wolfling.lab.data.files import Location, Source
from wolfling.lab.errors import InputError

_ARCHIVE = "cifar-10-binary.tar.gz"
_RECORD = 1 + 3 * 32 * 32
_PICKLES = (
    "the Python version of CIFAR-10, whose files are pickles and can run code. "
    f"Use the binary version, {_ARCHIVE}, or pass --download."
)
CIFAR10 = Source(
    "cifar10",
    "https://www.cs.toronto.edu/~kriz/",
    {_ARCHIVE: "c32a1d4ab5d03f1284b67883e8d87530"},
    folders=("cifar-10-batches-bin", "cifar-10-binary/cifar-10-batches-bin"),
    archives=(_ARCHIVE, "cifar-10-binary.tar"),
    mistakes=dict.fromkeys(
        ("data_batch_1", "cifar-10-batches-py/data_batch_1", "cifar-10-python.tar"), _PICKLES
    ),
)


def read_cifar10(where: Location) -> list[tuple[Tensor, Tensor]]:
    """Return the training and the test part: uint8 images of (n, 32, 32, 3), and labels."""
    names = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
    *batches, test = where.read(CIFAR10, dict.fromkeys(names, _records))
    sizes = [len(batch) for batch in batches]
    if min(sizes) < max(sizes):
        raise InputError(
            f"{names[sizes.index(min(sizes))]} is truncated: it has {min(sizes)} images and "
            f"another batch has {max(sizes)}. Replace it, or remove it and pass --download."
        )
    return [
        (part[:, 1:].unflatten(1, (3, 32, 32)).permute(0, 2, 3, 1).contiguous(), part[:, 0].long())
        for part in (torch.cat(batches), test)
    ]


def _records(data: bytes) -> Tensor:
    if not data or len(data) % _RECORD:
        raise ValueError(f"its {len(data):,} bytes are not whole records of {_RECORD:,} bytes")
    records = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(-1, _RECORD)
    if (records[:, 0] > 9).any():
        raise ValueError("it has labels above 9")
    return records
