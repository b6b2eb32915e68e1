"""Results on disk: named by their settings, and written whole or not at all."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import torch

from wolfling.lab.errors import InputError

FORMAT = 1
"""The version of the JSON files' layout."""

Settings = Mapping[str, Any]


def digest(settings: Settings) -> str:
    """Name some settings, together with everything else that the numbers depend on."""
    context = [FORMAT, version("wolfling"), torch.__version__, torch.get_num_threads()]
    text = json.dumps([context, settings], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once the block has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a text file atomically."""
    with atomic(path) as file:
        file.write(text.encode())


@dataclass(frozen=True)
class Store:
    """The finished runs under a results folder, which a repeated command reuses."""

    out: Path

    def __post_init__(self) -> None:
        try:
            (self.out / "runs").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot keep results in {self.out}: {error.strerror}.") from error

    def path(self, settings: Settings, suffix: str) -> Path:
        """Return where a file that belongs to these settings goes."""
        return self.out / "runs" / (digest(settings) + suffix)

    def remember(self, settings: Settings, compute: Callable[[], Any]) -> Any:
        """Return the result saved for these settings, after computing it if there is none."""
        path = self.path(settings, ".json")
        if not path.exists():
            record = {"format": FORMAT, "settings": settings, "result": compute()}
            write_text(path, json.dumps(record, default=repr))
        try:
            return json.loads(path.read_bytes())["result"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged. Delete it to repeat that run.") from error
