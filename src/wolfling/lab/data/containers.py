"""Folders and archives, as one mapping from paths to files."""

import gzip
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from wolfling.lab.errors import InputError

MAX_FILE_BYTES = 256 * 2**20  # Five times the largest file of any data set here.

Files = dict[PurePosixPath, Callable[[], Any]]
"""For each file's path within its container, a function that opens it."""


def in_folders(root: Path, folders: Iterable[str]) -> Files:
    """List the files that lie directly in these folders under `root`."""
    return {
        PurePosixPath(folder, path.name): partial(path.open, "rb")
        for folder in folders
        for path in (root / folder).glob("*")
        if path.is_file()
    }


@contextmanager
def in_archive(path: Path) -> Iterator[Files]:
    """List the files of a tar or zip archive. Its kind is told by its contents, not its name."""
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            yield {PurePosixPath(m.name): partial(tar.extractfile, m) for m in tar if m.isfile()}
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield {PurePosixPath(name): partial(archive.open, name) for name in archive.namelist()}
    else:
        raise InputError(
            f"{path} is not a tar or zip archive, or is cut short. Name the data's folder."
        )


def contents(files: Files, path: PurePosixPath) -> bytes:
    """Read a file, and unpack it if it is gzipped. Browsers may unpack one and keep its name."""
    file: IO[bytes]
    with files[path]() as file:
        is_gzipped = file.read(3) == b"\x1f\x8b\x08"
        file.seek(0)
        data = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return data
