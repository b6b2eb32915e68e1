"""The file of a pruned model, which is a safetensors file.

`NAME/values` holds a tensor's entries, flattened. Where there is a `NAME/mask`, a zlib stream of
one bit per entry, it holds only the nonzero ones. The metadata gives the format's version.

In format 1, the metadata's `shapes` is JSON with each tensor's shape.

Format 2 spends less on the header, which can be a third of a small model's file. The values of
dense vectors and scalars stand end to end in one `vectors:DTYPE` for each type. The metadata's
`index` is JSON, through zlib and Base64, with three keys: `shapes`; `unshrunk`, the first shapes
of the tensors that `shrink` narrowed; and `pools`, the names in each `vectors:DTYPE`. The
metadata's `checksum` is a CRC-32 of the rest of it and of every entry's name, type and bytes.
"""

import base64
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

FORMATS = ("1", "2")
_FORMAT_KEY = "wolfling.pruned"
_HEADER_BYTES = 80  # About what an entry adds to the header. A masked vector adds two.
_LARGEST_INDEX = 100_000_000  # In bytes, as for safetensors' own header.

Parts = dict[str, Tensor]
"""One tensor as it is stored: `"values"`, and perhaps `"mask"`."""


@dataclass(frozen=True)
class Contents:
    """What a file holds, by each tensor's name."""

    shapes: dict[str, list[int]]
    unshrunk: dict[str, list[int]]
    parts: dict[str, Parts]

    def to_bytes(self) -> bytes:
        entries: dict[str, Tensor] = {}
        pools = defaultdict(list)
        for name, parts in self.parts.items():
            if len(self.shapes[name]) < 2 and "mask" not in parts:
                pools[str(parts["values"].dtype).replace("torch.", "vectors:")].append(name)
            else:
                entries |= {f"{name}/{key}": part for key, part in parts.items()}
        for key, names in pools.items():
            entries[key] = torch.cat([self.parts[name]["values"] for name in names])
        index = json.dumps({"shapes": self.shapes, "unshrunk": self.unshrunk, "pools": pools})
        packed = base64.b64encode(zlib.compress(index.encode(), 9)).decode()
        metadata = {_FORMAT_KEY: FORMATS[-1], "index": packed}
        metadata["checksum"] = _checksum(metadata, entries)
        return safetensors.torch.save(entries, metadata)

    def decode(self) -> dict[str, Tensor]:
        """Return the dense tensors. Check `shapes` first: they decide how much memory it takes."""
        shapes = self.shapes.items()
        return {name: _decode(self.parts[name], name, torch.Size(shape)) for name, shape in shapes}


def read(path: str | PathLike[str]) -> Contents:
    """Read a file of any format, without unpacking its tensors."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        _check_format(metadata[_FORMAT_KEY])
        entries = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    if metadata[_FORMAT_KEY] == "1":
        index = {"shapes": json.loads(metadata["shapes"]), "unshrunk": {}, "pools": {}}
    elif metadata.pop("checksum") == _checksum(metadata, entries):
        packed = base64.b64decode(metadata["index"])
        index = json.loads(zlib.decompressobj().decompress(packed, _LARGEST_INDEX))
    else:
        raise ValueError("it is damaged, as its checksum does not match")
    shapes, parts = dict(index["shapes"]), defaultdict[str, Parts](dict)
    for pool, names in dict(index["pools"]).items():
        pieces = entries.pop(pool).split([math.prod(shapes[name]) for name in names])
        entries |= {f"{name}/values": piece for name, piece in zip(names, pieces, strict=True)}
    for key, entry in entries.items():
        name, _, part = key.rpartition("/")
        parts[name][part] = entry
    return Contents(shapes, dict(index["unshrunk"]), parts)


@contextmanager
def reading(path: str | PathLike[str]) -> Iterator[None]:
    """Turn whatever a wrong file causes into a `ValueError` that names it."""
    try:
        yield
    except (safetensors.SafetensorError, zlib.error, KeyError, TypeError) as error:
        raise ValueError(f"Cannot load {path}: it is damaged or not a pruned model.") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}.") from error


def encode_tensor(tensor: Tensor) -> Parts:
    """Return a tensor's values, with a mask in place of its zeros if that is smaller."""
    values, parts = tensor.detach().flatten().cpu(), {}
    kept = values.bool()
    saved = (len(values) - kept.count_nonzero()) * values.element_size()
    if saved > len(values) / 8 + _HEADER_BYTES * (1 + (tensor.ndim < 2)):
        packer = zlib.compressobj(strategy=zlib.Z_RLE)
        mask = packer.compress(np.packbits(kept.numpy()).tobytes()) + packer.flush()
        parts["mask"] = torch.frombuffer(bytearray(mask), dtype=torch.uint8)
        positions = torch.from_numpy(np.flatnonzero(kept.numpy()))
        values = _as_integers(values)[positions].view(values.dtype)
    return parts | {"values": values.clone(memory_format=torch.contiguous_format)}


def _decode(parts: Parts, name: str, shape: torch.Size) -> Tensor:
    values, size = parts["values"], shape.numel()
    if (mask := parts.get("mask")) is None:
        if values.shape != (size,):
            raise ValueError(f"the values of {name} are damaged")
        return values.view(shape)
    unpacker = zlib.decompressobj()
    bits = unpacker.decompress(mask.numpy().tobytes(), size // 8 + 2)  # No more than fits.
    positions = np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), count=size).view(bool))
    if not unpacker.eof or values.shape != positions.shape:
        raise ValueError(f"the mask of {name} is damaged")
    dense = _as_integers(values).new_zeros(size)
    dense[torch.from_numpy(positions)] = _as_integers(values)
    return dense.view(values.dtype).view(shape)


def _as_integers(values: Tensor) -> Tensor:
    """View entries as signed integers, since torch cannot index uint16 and some other types."""
    types = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return values.view(types.get(values.element_size(), values.dtype))


def _checksum(metadata: Mapping[str, str], entries: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for key, entry in sorted(entries.items()):
        checksum = zlib.crc32(f"{key} {entry.dtype} {entry.numel()}".encode(), checksum)
        if entry.numel():
            checksum = zlib.crc32(entry.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _check_format(version: str) -> None:
    if version not in FORMATS:
        raise ValueError(
            f"it has format {version[:20]} and this wolfling reads up to format {FORMATS[-1]}, so "
            "it is damaged or needs a newer wolfling"
        )
