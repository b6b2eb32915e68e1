"""`save_pruned` and `load_pruned`. `file_format` says what the file holds."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from wolfling.compress import file_format
from wolfling.compress.coverage import check_dense
from wolfling.compress.narrowing import original_shapes, resize
from wolfling.files import atomic
from wolfling.model.copies import Model
from wolfling.model.tensors import stored_tensors


def save_pruned(model: nn.Module, path: str | PathLike[str]) -> None:
    """Write a model's parameters and buffers without their zeros, and without pickle.

    Nothing is rounded. An existing file is replaced only once the new one is complete, and keeps
    its permissions. A symbolic link is followed.

    Args:
        model: Any module, such as the result of `prune` or `shrink`.
        path: The file to write, usually with the suffix `.safetensors`.

    Examples:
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

    Examples:
        >>> import tempfile
        >>> def build():
        ...     return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))
        >>> example = torch.randn(1, 20)
        >>> small = wf.shrink(wf.prune(build(), 0.75, by="filter", data=[example]), example)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     wf.save_pruned(small, f"{folder}/model.safetensors")
        ...     wf.load_pruned(build(), f"{folder}/model.safetensors")[0]
        Linear(in_features=20, out_features=16, bias=True)
    """
    state = savable(model)
    with file_format.reading(path):
        contents = file_format.read(path)
        _check_shapes(contents, model, state)
        loaded = {state[name]: tensor for name, tensor in contents.decode().items()}
    # The model's own dict has a tied weight under each name, and carries the layers' versions.
    named = model.state_dict(keep_vars=True)
    for name, tensor in named.items():
        named[name] = loaded[state.get(name, tensor)]
    resize(model, {old: new.shape for old, new in loaded.items() if old.shape != new.shape})
    model.load_state_dict(named)
    return model


def encode(model: nn.Module) -> bytes:
    """Return what `save_pruned` writes."""
    return contents_of(model).to_bytes()


def contents_of(model: nn.Module) -> file_format.Contents:
    state, first = savable(model), original_shapes(model)
    return file_format.Contents(
        {name: list(tensor.shape) for name, tensor in state.items()},
        {name: list(first[tensor]) for name, tensor in state.items() if tensor in first},
        {name: file_format.encode_tensor(tensor) for name, tensor in state.items()},
    )


def savable(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that go into the file, by name."""
    check_dense(model)
    state = stored_tensors(model)
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"{name} is not a dense tensor, which is all that the file can hold.")
        if tensor.is_complex() and tensor.dtype != torch.complex64:
            raise TypeError(f"{name} is {tensor.dtype}, but the file's complex type is complex64.")
    return state


def _check_shapes(
    contents: file_format.Contents, model: nn.Module, state: Mapping[str, Tensor]
) -> None:
    """Refuse shapes that are neither the model's nor shrunk from the model's."""
    wanted = {name: list(tensor.shape) for name, tensor in state.items()}
    first = original_shapes(model)
    for name in wanted | contents.shapes:
        there, here = contents.shapes.get(name), wanted.get(name)
        was_shrunk = (
            there
            and here
            and contents.unshrunk.get(name) == list(first.get(state[name], here))
            and len(there) == len(here)
            and all(0 < new <= old for new, old in zip(there, here, strict=True))
        )
        if there != here and not was_shrunk:
            shown = ["missing" if shape is None else shape for shape in (there, here)]
            raise ValueError(f"{name} is {shown[0]} in the file and {shown[1]} in the model")
