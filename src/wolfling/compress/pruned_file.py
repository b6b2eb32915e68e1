"""A compact file for a pruned model.

It is a safetensors file. `NAME/values` holds a tensor's entries, flattened. Where there is a
`NAME/mask`, a zlib stream of one bit per entry, it holds only the nonzero ones. The metadata
gives the format's version and each tensor's shape.
"""

import json
import uuid
import zlib
from os import PathLike
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

FORMAT = "1"
_FORMAT_KEY = "wolfling.pruned"

Model = TypeVar("Model", bound=nn.Module)


def save_pruned(model: nn.Module, path: str | PathLike[str]) -> None:
    """Write a model's parameters and buffers without their zeros, and without pickle.

    Nothing is rounded. An existing file is replaced only once the new one is complete.
    """
    contents, path = encode(model), Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(contents)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def encode(model: nn.Module) -> bytes:
    """Return what `save_pruned` writes."""
    state, entries = _state(model), {}
    for name, tensor in state.items():
        values = tensor.detach().flatten().cpu()
        kept = values.bool()
        if 8 * (len(values) - kept.count_nonzero()) * values.element_size() > len(values):
            packer = zlib.compressobj(strategy=zlib.Z_RLE)
            mask = packer.compress(np.packbits(kept.numpy()).tobytes()) + packer.flush()
            entries[f"{name}/mask"] = torch.frombuffer(bytearray(mask), dtype=torch.uint8)
            values = values[torch.from_numpy(np.flatnonzero(kept.numpy()))]
        entries[f"{name}/values"] = values.clone(memory_format=torch.contiguous_format)
    shapes = json.dumps({name: tensor.shape for name, tensor in state.items()})
    return safetensors.torch.save(entries, {_FORMAT_KEY: FORMAT, "shapes": shapes})


def load_pruned(model: Model, path: str | PathLike[str]) -> Model:
    """Fill a model from a file that `save_pruned` wrote, and return it.

    The model must have the architecture of the saved one. If it does not, or the file is
    damaged, a `ValueError` says so and the model is unchanged.
    """
    state = _state(model)
    try:
        with safetensors.safe_open(path, "pt") as file:
            _check(file.metadata() or {}, state)
            entries = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        loaded = {name: _decode(entries, name, tensor.shape) for name, tensor in state.items()}
    except (safetensors.SafetensorError, zlib.error, KeyError, TypeError) as error:
        raise ValueError(f"Cannot load {path}: it is damaged or not a pruned model.") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}.") from error
    by_identity = {id(state[name]): tensor for name, tensor in loaded.items()}
    aliases = model.state_dict(keep_vars=True).items()
    model.load_state_dict(loaded | {n: by_identity[id(t)] for n, t in aliases if n not in loaded})
    return model


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's state, a tied weight under its first name only."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise TypeError(f"{name} is not a dense tensor, which is all that the file can hold.")
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())


def _check(metadata: dict[str, str], state: dict[str, Tensor]) -> None:
    """Refuse another format or another architecture, before anything is unpacked."""
    if metadata[_FORMAT_KEY] != FORMAT:
        raise ValueError(
            f"it has format {metadata[_FORMAT_KEY][:20]} and this wolfling reads format {FORMAT}"
        )
    saved = dict(json.loads(metadata["shapes"]))
    wanted = {name: list(tensor.shape) for name, tensor in state.items()}
    for name in wanted | saved:
        if saved.get(name) != wanted.get(name):
            there, here = (shapes.get(name, "missing") for shapes in (saved, wanted))
            raise ValueError(f"{name} is {there} in the file and {here} in the model")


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
