"""CIFAR-10, in its binary version or in the Python version that torchvision downloads."""

import pickletools

import numpy as np
import torch
from torch import Tensor

from wolfling.lab.data.files import DataSet, Location
from wolfling.lab.errors import InputError

_ARCHIVE = "cifar-10-binary.tar.gz"
_RECORD = 1 + 3 * 32 * 32
_KEYS = (b"data", b"labels", b"filenames", b"batch_label")
CIFAR10 = DataSet(
    "cifar10",
    "https://www.cs.toronto.edu/~kriz/",
    {_ARCHIVE: "c32a1d4ab5d03f1284b67883e8d87530"},
    folders=("cifar-10-batches-bin", "cifar-10-binary/cifar-10-batches-bin", "cifar-10-batches-py"),
    archives=(_ARCHIVE, "cifar-10-binary.tar", "cifar-10-python.tar.gz", "cifar-10-python.tar"),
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
    if data.startswith(b"\x80"):  # A pickle. The binary version starts with a label.
        data = _from_pickle(data)
    if not data or len(data) % _RECORD:
        raise ValueError(f"its {len(data):,} bytes are not complete records of {_RECORD:,} bytes")
    records = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(-1, _RECORD)
    if (records[:, 0] > 9).any():
        raise ValueError("it has labels above 9")
    return records


def _from_pickle(data: bytes) -> bytes:
    """Turn a pickled batch into binary records. The pickle is parsed, and never run."""
    key, labels, pixels, by_columns = None, [], b"", False
    for opcode, argument, _ in pickletools.genops(data):
        if isinstance(argument, str | bytes | bytearray):
            text = argument.encode("latin-1") if isinstance(argument, str) else bytes(argument)
            if text in _KEYS:
                key = text
            elif key == b"data" and len(text) >= _RECORD - 1:
                pixels = text
            elif key == b"data" and text == b"F":
                by_columns = True
        elif key == b"labels" and opcode.name == "BININT1":
            labels.append(argument)
        elif key == b"data" and not pixels and opcode.name in ("NEWTRUE", "NEWFALSE"):
            by_columns = opcode.name == "NEWTRUE"  # NumPy's last flag before the array's bytes.
    if not labels or len(pixels) != len(labels) * (_RECORD - 1):
        raise ValueError(f"it is a pickle of {len(labels):,} labels and {len(pixels):,} pixels")
    rows = np.frombuffer(pixels, np.uint8).reshape(
        len(labels), -1, order="F" if by_columns else "C"
    )
    return np.column_stack([np.array(labels, np.uint8), rows]).tobytes()
