"""The folder of an export: what it may replace, its files, and the linker."""

import contextlib
import ctypes
import importlib.util
import json
import keyword
import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from wolfling.export.code.interface import MAX_RANK
from wolfling.export.graph import DTYPES
from wolfling.export.result import summary
from wolfling.export.targets import Machine

FORMAT = "wolfling export 1"

_HERE = Path(__file__).parent
_RUNTIME_IMPORTS = "collections contextlib ctypes json mmap numpy os pathlib threading typing"
_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE.


def name_of(folder: Path) -> str:
    """Return the name of the package, which also starts each C symbol."""
    name = Path(os.path.abspath(folder)).name  # noqa: PTH100, as a link keeps its own name
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ValueError(
            f"The folder's name, {name!r}, becomes a Python package and starts each C function. "
            "Use ASCII letters, digits and underscores, as in 'my_model'."
        )
    if name in _RUNTIME_IMPORTS.split():
        raise ValueError(f"A package named {name!r} would hide one that it needs. Rename it.")
    return name


def check_replaceable(folder: Path) -> None:
    """Refuse a path unless it is new, an empty folder, or nothing but an earlier export."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is not a folder. Export to another name.")
    present, own = {path.name for path in folder.iterdir()}, set()
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        about = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        if about["format"] == FORMAT:
            own = {"__init__.py", "__pycache__", "model.json", "weights.bin", about["library"]}
            own |= {f"{about['name']}.h", f"{about['name']}.o"}
    if others := present - own:
        raise FileExistsError(
            f"{folder} holds {min(others)!r}, which is no part of an export, and exporting would "
            "delete it. Move that out, or export to another name."
        )


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if the block succeeds."""
    folder = Path(os.path.realpath(folder))
    nearest = next(parent for parent in folder.parents if parent.exists())
    draft = nearest / f".{uuid.uuid4().hex}"
    draft.mkdir()
    try:
        yield draft
        for path in draft.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        check_replaceable(folder)
        if folder.exists():
            shutil.copymode(folder, draft)
            _exchange(draft, folder)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _exchange(draft: Path, folder: Path) -> None:
    """Swap two folders: in one step where the system can, and else in steps that are undone."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    ends = _CURRENT_FOLDER, os.fsencode(draft), _CURRENT_FOLDER, os.fsencode(folder)
    if rename and rename(*ends, _RENAME_EXCHANGE) == 0:
        return
    old = draft.with_name(f"{draft.name}.old")
    try:
        folder.rename(old)
        draft.rename(folder)
    finally:
        if old.exists():
            old.rename(draft if folder.exists() else folder)


def library_name(name: str, machine: Machine) -> str:
    return f"lib{name}.{'dylib' if 'apple' in machine.target.triple else 'so'}"


def link_command(name: str, machine: Machine, linker: Sequence[str] = ("cc",)) -> list[str]:
    return [*linker, "-shared", "-o", library_name(name, machine), f"{name}.o", "-lm", "-pthread"]


def link(folder: Path, name: str, machine: Machine) -> str | None:
    """Make the shared library with the first linker that can. If none can, say why."""
    chosen = shlex.split(os.environ.get("CC", ""))
    linkers = [chosen] if chosen else [["aarch64-linux-gnu-gcc" if machine.is_foreign else "cc"]]
    if not chosen and importlib.util.find_spec("ziglang"):
        system = ["-target", "aarch64-linux-gnu"] if machine.is_foreign else []
        linkers.append([sys.executable, "-m", "ziglang", "cc", *system])
    reasons = []
    for linker in linkers:
        try:
            command = link_command(name, machine, linker)
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            reasons.append(f"{linker[0]} cannot be run: {error.strerror}")
            continue
        if done.returncode == 0 and (folder / library_name(name, machine)).exists():
            return None
        (folder / library_name(name, machine)).unlink(missing_ok=True)
        reasons.append(f"{linker[0]} failed: {done.stderr.strip()[-300:]}")
    return "; ".join(reasons)


def write_texts(folder: Path, about: Mapping[str, Any]) -> None:
    """Write the description, the Python package and the C header."""
    (folder / "model.json").write_text(json.dumps(about, indent=1) + "\n", encoding="utf-8")
    shutil.copyfile(_HERE / "runtime.py", folder / "__init__.py")
    name = about["name"]
    lines = [
        f"{kind}[{number}]  {summary(tensor)}"
        for kind in ("inputs", "outputs")
        for number, tensor in enumerate(about[kind])
    ]
    if state := about["state"]:
        offsets = ", ".join(str(part["offset"]) for part in state)
        lines += [
            "",
            f"The last {len(state)} inputs are the state: pass the last outputs of the call before",
            f"or, at first, the data in weights.bin at the bytes {offsets}.",
        ]
    dtypes = (f"{name}_{str(dtype).removeprefix('torch.')}" for dtype in DTYPES)
    header = Template((_HERE / "templates" / "model.h").read_text(encoding="utf-8")).substitute(
        name=name,
        target=about["target"],
        suffix=Path(about["library"]).suffix,
        tensors="\n".join(f" * {_commentable(line)}".rstrip() for line in lines),
        inputs=len(about["inputs"]),
        outputs=len(about["outputs"]),
        dtypes=", ".join(f"{dtype} = {code}" for code, dtype in enumerate(dtypes, 1)),
        max_rank=MAX_RANK,
    )
    (folder / f"{name}.h").write_text(header, encoding="ascii")


def _commentable(text: str) -> str:
    """Keep to printable ASCII, with nothing that ends a comment, opens one or is a trigraph."""
    return re.sub(r"[^ -~]|(?<=\*)/|(?<=/)\*|(?<=\?)\?", "_", text)
