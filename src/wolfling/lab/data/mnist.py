"""MNIST and Fashion-MNIST, in the IDX format."""

import math
import struct

import torch
from torch import Tensor

from wolfling.lab.data.files import Location, Source
from wolfling.lab.errors import InputError

MNIST = Source(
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
FASHION_MNIST = Source(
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


def read_mnist(where: Location, source: Source = MNIST) -> list[tuple[Tensor, Tensor]]:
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
    return parts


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
