"""Atomic and durable writes of files and directories."""

import contextlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

TEMPORARY_PREFIX = ".partial-"

PathLike = str | os.PathLike[str]


def convert_to_path(path: PathLike) -> Path:
    return Path(path).expanduser()


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    The data is synced before the rename and the directory after it. A caller can therefore delete
    files that the previous version referred to, without risking both in a power loss.
    """
    path = path.absolute()  # the block may run user code that changes the working directory
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary
        if temporary.is_file():
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        elif path.is_dir():
            path.rmdir()  # raises unless it is empty
        temporary.replace(path)
        sync_directory(path.parent)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        temporary.unlink(missing_ok=True)


def sync_directory(directory: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_missing_or_empty(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def create_unique_directory(path: Path) -> Path:
    """Create and return the first of `path`, `path`-2, `path`-3, ... that does not exist."""
    for number in itertools.count(1):
        candidate = path.with_name(f"{path.name}-{number}") if number > 1 else path
        if not candidate.exists():
            with contextlib.suppress(FileExistsError):
                candidate.mkdir(parents=True)
                break
    return candidate
