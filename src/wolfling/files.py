"""Writing a file completely or not at all."""

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Do as `open(path, "wb")`, but keep the old contents until the block has finished.

    So a symbolic link is followed, and an existing file keeps its owner and its permissions.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}")
    try:
        if _is_new(path) or _make_twin(draft, target):
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        else:
            with tempfile.TemporaryFile() as file:
                yield file
                file.seek(0)
                with path.open("wb") as destination:
                    shutil.copyfileobj(file, destination)
    finally:
        draft.unlink(missing_ok=True)


def _is_new(path: Path) -> bool:
    try:
        path.stat()  # Unlike `exists`, it reports links that lead in a circle.
    except FileNotFoundError:
        return True
    return False


def _make_twin(draft: Path, target: Path) -> bool:
    """Make an empty file that can take the place of `target`, and tell whether that is possible.

    It is not for a pipe or a device, a file with several names, or one that may not be written.
    """
    try:
        old = target.stat()
        if not stat.S_ISREG(old.st_mode) or old.st_nlink > 1 or not os.access(target, os.W_OK):
            return False
        draft.touch(mode=0o600)
        if hasattr(os, "chown"):
            os.chown(draft, old.st_uid, old.st_gid)
        shutil.copystat(target, draft)
    except OSError:
        return False
    return True
