"""Find a data set's files in the forms that people keep them, or download them."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

import pooch

from wolfling.lab.data.containers import Files, contents, in_archive, in_folders
from wolfling.lab.errors import InputError

T = TypeVar("T")

_UNPACKING = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_DAMAGED = (OSError, EOFError, ValueError, RuntimeError, *_UNPACKING)


@dataclass(frozen=True)
class DataSet:
    """A public data set.

    Attributes:
        name: The folder that downloads go to.
        url: The address that the names in `checksums` follow.
        checksums: The md5 of each file to download.
        folders: Where else the files may lie, under the path that the user names.
        archives: What an archive of the files may be called.
    """

    name: str
    url: str
    checksums: Mapping[str, str]
    folders: tuple[str, ...] = ()
    archives: tuple[str, ...] = ()


@dataclass(frozen=True)
class Location:
    """Where data is: a folder or an archive, by default the user's cache folder.

    With `download`, files that are missing there are fetched and checked.
    """

    path: Path | str | None = None
    download: bool = False

    def read(self, source: DataSet, parsers: Mapping[str, Callable[[bytes], T]]) -> list[T]:
        """Parse each named file. A parser raises `ValueError` to say what is wrong with it."""
        root = Path(self.path or pooch.os_cache("wolfling")).expanduser()
        if (found := _read(source, root, parsers, must=not self.download)) is None:
            _download(source, root / source.name)
            found = _read(source, root, parsers, must=True)
        assert found is not None
        return found


def _read(
    source: DataSet, root: Path, parsers: Mapping[str, Callable[[bytes], T]], must: bool
) -> list[T] | None:
    """Parse the files of the first folder that holds them all."""
    subject, fewest_absent = str(root), list(parsers)
    try:
        with ExitStack() as archives:
            for container, files, folder in _candidates(source, root, archives):
                paths = {name: _locate(files, folder, name) for name in parsers}
                if absent := [name for name, path in paths.items() if path is None]:
                    fewest_absent = min(fewest_absent, absent, key=len)
                    continue
                results = []
                for path, parse in zip(filter(None, paths.values()), parsers.values(), strict=True):
                    subject = str(container / path)
                    results.append(parse(contents(files, path)))
                return results
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(
            f"Cannot read {subject}: {error}. Replace it, or remove it and pass --download."
        ) from error
    if must:
        raise InputError(
            f"{source.name} needs {', '.join(fewest_absent)}, not found in {root}. "
            "Name the right folder with --data, or pass --download."
        )
    return None


def _candidates(
    source: DataSet, root: Path, archives: ExitStack
) -> Iterator[tuple[Path, Files, PurePosixPath]]:
    """Yield each folder, on disk or in an archive, that may hold the files; the likeliest first."""
    folders = (source.name, *source.folders, "")
    files = in_folders(root, folders)
    yield from ((root, files, PurePosixPath(folder)) for folder in folders)
    inside = (root / folder / name for folder in folders for name in source.archives)
    for archive in filter(Path.is_file, (root, *inside)):
        files = archives.enter_context(in_archive(archive))
        parents = sorted({path.parent for path in files})
        parents.sort(key=lambda parent: not any(map(parent.match, filter(None, folders))))
        yield from ((archive, files, parent) for parent in parents)


def _locate(files: Files, folder: PurePosixPath, name: str) -> PurePosixPath | None:
    stems = (name, name.replace("-idx", ".idx"), name.removesuffix(".bin"))
    paths = (folder / (stem + suffix) for stem in stems for suffix in ("", ".gz"))
    return next((path for path in paths if path in files), None)


def _download(source: DataSet, folder: Path) -> None:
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
