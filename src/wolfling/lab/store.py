"""Results on disk: named by their settings, and written completely or not at all."""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from wolfling.files import atomic
from wolfling.lab.errors import InputError
from wolfling.lab.fingerprint import source_fingerprint

T = TypeVar("T")

FORMAT = 1
"""The version of the JSON files' layout."""

Settings = Mapping[str, Any]


def digest(settings: Settings) -> str:
    """Name some settings, together with everything else that the numbers depend on."""
    software = [source_fingerprint(), torch.__version__, platform.python_version()]
    machine = [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    numerics = [torch.get_default_dtype(), torch.get_float32_matmul_precision()]
    switches = sorted(item for item in os.environ.items() if item[0].startswith("WOLFLING_"))
    context = [FORMAT, software, machine, numerics, switches]
    text = json.dumps([*context, settings], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def write(path: Path, data: bytes | str) -> None:
    """Write a file atomically, and the folders that it is in."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(data.encode() if isinstance(data, str) else data)


def read(path: Path, parse: Callable[[dict[str, Any]], T], remedy: str) -> T:
    """Read one of the lab's JSON files. `remedy` tells the user what to do if it is damaged."""
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise InputError(f"{path} has format {record['format']}. Upgrade wolfling to read it.")
        return parse(record)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged. {remedy}") from error


@dataclass
class Store:
    """The finished runs under a results folder, which a repeated command reuses."""

    out: Path
    _made: set[Path] = field(default_factory=set)
    _found: set[Path] = field(default_factory=set)

    def __post_init__(self) -> None:
        try:
            (self.out / "runs").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot keep results in {self.out}: {error.strerror}.") from error

    @property
    def reuse(self) -> str:
        """A sentence on the runs that came from an earlier command, or nothing if none did."""
        if not self._found:
            return ""
        return (
            f"Reused {len(self._found)} of {len(self._found | self._made)} runs from an earlier "
            "command with the same code, data and settings. Their times are those measured then."
        )

    def path(self, settings: Settings, suffix: str) -> Path:
        """Return where a file that belongs to these settings goes."""
        return self.out / "runs" / (digest(settings) + suffix)

    def remember(
        self, settings: Settings, compute: Callable[[], Any], parse: Callable[..., T]
    ) -> T:
        """Return the result saved for these settings, after computing it if there is none.

        `compute` returns a dictionary for JSON, whose items `parse` gets as keyword arguments.
        """
        path = self.path(settings, ".json")
        if not path.exists():
            record = {"format": FORMAT, "settings": settings, "result": compute()}
            write(path, json.dumps(record, default=repr))
            self._made.add(path)
        elif path not in self._made:
            self._found.add(path)
        return read(path, lambda record: parse(**record["result"]), "Delete it to repeat that run.")
