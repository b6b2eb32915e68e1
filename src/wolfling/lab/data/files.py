"""Find a data set's files in the forms that people keep them, or download them."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from posixpath import join
from typing import TypeVar

import fsspec
import pooch

from wolfling.lab.errors import InputError

T = TypeVar("T")

MAX_FILE_BYTES = 256 * 2**20  # Five times the largest file of any data set here.
_DAMAGED = (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Source:
    """A public data set.

    Attributes:
        name: The folder that downloads go to.
        url: The address that the names in `checksums` follow.
        checksums: The md5 of each file to download.
        folders: Where else the files may lie, under the path that the user names.
        archives: What an archive of the files may be called.
        mistakes: Paths that show the user has the wrong thing, and what to tell them.
    """

    name: str
    url: str
    checksums: Mapping[str, str]
    folders: tuple[str, ...] = ()
    archives: tuple[str, ...] = ()
    mistakes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Location:
    """Where data is: a folder or an archive, by default the user's cache folder.

    With `download`, files that are missing there are fetched and checked.
    """

    path: Path | str | None = None
    download: bool = False

    def read(self, source: Source, parsers: Mapping[str, Callable[[bytes], T]]) -> list[T]:
        """Parse each named file. A parser raises `ValueError` to say what is wrong with it."""
        root = Path(self.path or pooch.os_cache("wolfling")).expanduser()
        subject = str(root)
        try:
            found = _find(source, root, list(parsers))
            if found is None and self.download:
                _download(source, root / source.name)
                found = _find(source, root, list(parsers))
            if found is None:
                raise _missing(source, root, list(parsers))
            filesystem, paths = found
            results = []
            for path, parse in zip(paths, parsers.values(), strict=True):
                subject = path if Path(path).is_absolute() else f"{path}, archived in {root}"
                results.append(parse(_contents(filesystem, path)))
        except InputError:
            raise
        except _DAMAGED as error:
            raise InputError(
                f"Cannot read {subject}: {error}. Replace it, or remove it and pass --download."
            ) from error
        return results


def _places(source: Source, root: Path) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
    """Yield each folder, on disk or inside an archive, that may hold the files."""
    folders = (source.name, *source.folders, "")
    if root.is_dir():
        for folder in folders:
            yield fsspec.filesystem("file"), (root / folder).resolve().as_posix()
    inside = (root / folder / name for folder in folders for name in source.archives)
    for archive in filter(Path.is_file, (root, *inside)):
        kind = "zip" if archive.suffix == ".zip" else "tar"
        if kind == "tar" and not tarfile.is_tarfile(archive):
            raise InputError(f"{archive} is not a tar or zip archive. Name the data's folder.")
        filesystem = fsspec.filesystem(kind, fo=str(archive), skip_instance_cache=True)
        for top, folder in product(("", "."), folders):
            yield filesystem, join(top, folder)


def _locate(filesystem: fsspec.AbstractFileSystem, folder: str, name: str) -> str | None:
    spellings = product((name, name.replace("-idx", ".idx")), ("", ".gz"))
    paths = (join(folder, stem + suffix) for stem, suffix in spellings)
    return next(filter(filesystem.isfile, paths), None)


def _find(
    source: Source, root: Path, names: list[str]
) -> tuple[fsspec.AbstractFileSystem, list[str]] | None:
    """Return the first place that holds every file, and their paths there."""
    for filesystem, folder in _places(source, root):
        paths = [path for name in names if (path := _locate(filesystem, folder, name))]
        if len(paths) == len(names):
            return filesystem, paths
    return None


def _missing(source: Source, root: Path, names: list[str]) -> InputError:
    for filesystem, folder in _places(source, root):
        for path, advice in source.mistakes.items():
            if _locate(filesystem, folder, path):
                return InputError(f"{root} holds {advice}")
        absent = [name for name in names if not _locate(filesystem, folder, name)]
        if len(absent) < len(names):
            names = absent
            break
    return InputError(
        f"{source.name} needs {', '.join(names)}, not found in {root}. "
        "Name the right folder with --data, or pass --download."
    )


def _contents(filesystem: fsspec.AbstractFileSystem, path: str) -> bytes:
    with filesystem.open(path, compression="infer") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return data


def _download(source: Source, folder: Path) -> None:
    """Fetch the files that are not there yet. One that fails its checksum is not kept."""
    for name, md5 in source.checksums.items():
        if not (folder / name).exists():
            try:
                pooch.retrieve(source.url + name, f"md5:{md5}", name, folder)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"Cannot download {source.url + name} to {folder}: {error} "
                    "Try again, or fetch it by hand and name its folder with --data."
                ) from error
