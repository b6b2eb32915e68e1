"""A compact file for a pruned or shrunk model.

It is a safetensors file. `NAME/values` holds a tensor's entries, flattened. Where there is a
`NAME/mask`, a zlib stream of one bit per entry, it holds only the nonzero ones. The metadata
gives the format's version and, under `shapes`, each tensor's shape.

Format 2 adds two keys. `unshrunk` gives the first shapes of the tensors that `shrink` narrowed.
`checksum` is a CRC-32 of all the other metadata and of every entry's name, type and bytes.
"""

import json
import zlib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from wolfling.compress.copies import Model
from wolfling.compress.coverage import check_model, stored_tensors
from wolfling.compress.narrowing import original_shapes, resize
from wolfling.files import atomic

FORMATS = ("1", "2")
_FORMAT_KEY = "wolfling.pruned"


def save_pruned(model: nn.Module, path: str | PathLike[str]) -> None:
    """Write a model's parameters and buffers without their zeros, and without pickle.

    Nothing is rounded. An existing file is replaced only once the new one is complete.

    Args:
        model: Any module, such as the result of `prune` or `shrink`.
        path: The file to write, usually with the suffix `.safetensors`.

    Example:
        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = f"{folder}/model.safetensors"
        ...     wf.save_pruned(wf.prune(nn.Linear(500, 500), 0.95), path)
        ...     os.path.getsize(path) < 70_000  # The dense weights take 1,000,000 bytes.
        True
    """
    contents, path = encode(model), Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    with atomic(path) as file:
        file.write(contents)


def load_pruned(model: Model, path: str | PathLike[str]) -> Model:
    """Fill a model from a file that `save_pruned` wrote, and return it.

    Args:
        model: A model of the saved one's architecture. If that one was shrunk, build the original
            architecture: its layers are narrowed in place, so make any optimizer afterwards.
        path: The file to read.

    Raises:
        ValueError: The file is damaged or of another architecture. The model is unchanged.

    Example:
        >>> import tempfile
        >>> def build():
        ...     return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))
        >>> small = wf.shrink(wf.prune(build(), 0.75, by="filter"), torch.randn(1, 20))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     wf.save_pruned(small, f"{folder}/model.safetensors")
        ...     wf.load_pruned(build(), f"{folder}/model.safetensors")[0]
        Linear(in_features=20, out_features=16, bias=True)
    """
    state = savable(model)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata[_FORMAT_KEY])
            entries = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        is_checked = metadata[_FORMAT_KEY] != "1" or "checksum" in metadata
        if is_checked and metadata.pop("checksum") != _checksum(metadata, entries):
            raise ValueError("it is damaged, as its checksum does not match")
        shapes = _fitting_shapes(metadata, model, state)
        loaded = {state[name]: _decode(entries, name, shape) for name, shape in shapes.items()}
    except (safetensors.SafetensorError, zlib.error, KeyError, TypeError) as error:
        raise ValueError(f"Cannot load {path}: it is damaged or not a pruned model.") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}.") from error
    aliases = model.state_dict(keep_vars=True)
    named = {name: loaded[state.get(name, tensor)] for name, tensor in aliases.items()}
    resize(model, {old: new.shape for old, new in loaded.items() if old.shape != new.shape})
    model.load_state_dict(named)
    return model


def encode(model: nn.Module) -> bytes:
    """Return what `save_pruned` writes."""
    return pack(model, {name: encode_tensor(tensor) for name, tensor in savable(model).items()})


def pack(model: nn.Module, encoded: Mapping[str, Mapping[str, Tensor]]) -> bytes:
    """Make a file of a model's tensors, each as `encode_tensor` gave it."""
    state, first = savable(model), original_shapes(model)
    entries = {f"{name}/{key}": part for name in encoded for key, part in encoded[name].items()}
    metadata = {
        _FORMAT_KEY: FORMATS[-1],
        "shapes": json.dumps({name: tensor.shape for name, tensor in state.items()}),
        "unshrunk": json.dumps({name: first[t] for name, t in state.items() if t in first}),
    }
    return safetensors.torch.save(entries, metadata | {"checksum": _checksum(metadata, entries)})


def encode_tensor(tensor: Tensor) -> dict[str, Tensor]:
    """Return a tensor's values, with a mask in place of its zeros if that is smaller."""
    values, parts = tensor.detach().flatten().cpu(), {}
    kept = values.bool()
    if 8 * (len(values) - kept.count_nonzero()) * values.element_size() > len(values):
        packer = zlib.compressobj(strategy=zlib.Z_RLE)
        mask = packer.compress(np.packbits(kept.numpy()).tobytes()) + packer.flush()
        parts["mask"] = torch.frombuffer(bytearray(mask), dtype=torch.uint8)
        values = values[torch.from_numpy(np.flatnonzero(kept.numpy()))]
    return parts | {"values": values.clone(memory_format=torch.contiguous_format)}


def savable(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that go into the file, by name."""
    check_model(model)
    state = stored_tensors(model)
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"{name} is not a dense tensor, which is all that the file can hold.")
    return state


def _checksum(metadata: Mapping[str, str], entries: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for key, entry in sorted(entries.items()):
        checksum = zlib.crc32(f"{key} {entry.dtype} {entry.numel()}".encode(), checksum)
        if entry.numel():
            checksum = zlib.crc32(entry.flatten().view(torch.uint8).numpy(), checksum)
    return f"{checksum:08x}"


def _check_format(version: str) -> None:
    if version not in FORMATS:
        raise ValueError(
            f"it has format {version[:20]} and this wolfling reads up to format {FORMATS[-1]}, so "
            "it is damaged or needs a newer wolfling"
        )


def _fitting_shapes(
    metadata: Mapping[str, str], model: nn.Module, state: Mapping[str, Tensor]
) -> dict[str, torch.Size]:
    """Return the saved shapes, if they are the model's or were shrunk from the model's."""
    saved, unshrunk = (dict(json.loads(metadata.get(key, "{}"))) for key in ("shapes", "unshrunk"))
    wanted = {name: list(tensor.shape) for name, tensor in state.items()}
    first = original_shapes(model)
    for name in wanted | saved:
        there, here = (shapes.get(name, "missing") for shapes in (saved, wanted))
        was_shrunk = (
            name in state
            and unshrunk.get(name) == list(first.get(state[name], here))
            and len(there) == len(here)
            and all(0 < new <= old for new, old in zip(there, here, strict=True))
        )
        if there != here and not was_shrunk:
            raise ValueError(f"{name} is {there} in the file and {here} in the model")
    return {name: torch.Size(saved[name]) for name in state}


def _decode(entries: dict[str, Tensor], name: str, shape: torch.Size) -> Tensor:
    values, size = entries[f"{name}/values"], shape.numel()
    if (mask := entries.get(f"{name}/mask")) is None:
        if values.shape != (size,):
            raise ValueError(f"the values of {name} are damaged")
        return values.view(shape)
    unpacker = zlib.decompressobj()
    bits = unpacker.decompress(mask.numpy().tobytes(), size // 8 + 2)  # No more than fits.
    positions = np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), count=size).view(bool))
    if not unpacker.eof or values.shape != positions.shape:
        raise ValueError(f"the mask of {name} is damaged")
    dense = values.new_zeros(size)
    dense[torch.from_numpy(positions)] = values
    return dense.view(shape)
