"""MNIST and Fashion-MNIST, in the IDX format."""

import math
import struct

import torch
from torch import Tensor

from wolfling.lab.data.files import DataSet, Location
from wolfling.lab.errors import InputError

MNIST = DataSet(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
    folders=("MNIST/raw", "MNIST", "raw"),
)
FASHION_MNIST = DataSet(
    "fashion-mnist",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    {
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    },
    folders=("FashionMNIST/raw", "FashionMNIST", "raw"),
)

_INK = {"mnist": (0.1, 0.27), "fashion-mnist": (0.4, 0.65)}
"""Bounds on the share of pixels that are not black, which is 0.19 and 0.50 on average."""

_PARTS = {
    "mnist": [(60_000, [5, 0, 4, 1, 9, 2, 1, 3]), (10_000, [7, 2, 1, 0, 4, 1, 4, 9])],
    "fashion-mnist": [(60_000, [9, 0, 0, 3, 0, 2, 7, 2]), (10_000, [9, 2, 1, 1, 6, 1, 4, 6])],
}
"""The size and the first labels of the training and the test part."""


def read_mnist(where: Location, source: DataSet = MNIST) -> list[tuple[Tensor, Tensor]]:
    """Return the training and the test part: uint8 images of (n, 28, 28, 1), and labels."""
    parsers = {
        name.removesuffix(".gz"): _images if "images" in name else _labels
        for name in source.checksums
    }
    tensors = where.read(source, parsers)
    parts = list(zip(tensors[::2], tensors[1::2], strict=True))
    for images, labels in parts:
        if len(images) != len(labels):
            raise InputError(
                f"{source.name} has {len(images)} images for {len(labels)} labels. "
                "Check that the training and test files were not swapped."
            )
    _check_identity(source.name, parts)
    return parts


def _check_identity(name: str, parts: list[tuple[Tensor, Tensor]]) -> None:
    """Refuse the files of another data set. Several have the same names, sizes and format."""
    remedy = "Name the right folder with --data, or pass --download with another folder."
    for (images, labels), (size, first) in zip(parts, _PARTS[name], strict=True):
        ink = images[:1000].count_nonzero() / max(1, images[:1000].numel())
        for other, (least, most) in _INK.items():
            if other != name and len(images) >= 20 and least < ink < most:
                raise InputError(f"The files given for {name} hold {other}'s images. {remedy}")
        if len(labels) == size and labels[: len(first)].tolist() != first:
            raise InputError(
                f"The files given for {name} do not start with its labels, so they hold another "
                f"data set or were reordered. {remedy}"
            )


def _idx(data: bytes, item: tuple[int, ...]) -> Tensor:
    """Parse an IDX file of unsigned bytes whose items have the given shape."""
    header = struct.Struct(f">{2 + len(item)}I")
    magic, count, *shape = header.unpack_from(data.ljust(header.size))
    if (magic, tuple(shape)) != (0x801 + len(item), item):
        raise ValueError(f"it is not an IDX file of {'28×28 images' if item else 'labels'}")
    expected = header.size + count * math.prod(item)
    if len(data) != expected:
        raise ValueError(f"it has {len(data):,} bytes where its header gives {expected:,}")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)[header.size :].view(count, *item)


def _images(data: bytes) -> Tensor:
    return _idx(data, (28, 28)).unsqueeze(-1)


def _labels(data: bytes) -> Tensor:
    labels = _idx(data, ()).long()
    if (labels > 9).any():
        raise ValueError("it has labels above 9")
    return labels
