"""Overwrite protection for reports, exports and videos: td3 replaces only its own output."""

import contextlib
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from td3.errors import RunExistsError
from td3.runs.directory import RunDirectory
from td3.runs.writer import LOCK_FILE
from td3.utils.files import write_atomically


class OutputType(NamedTuple):
    """A type of file that td3 writes.

    Attributes:
        description: The name of the type in error messages, such as "report".
        patterns: Regular expressions that all occur in every file of this type that any version
            of td3 has written.
    """

    description: str
    patterns: tuple[bytes, ...]


def is_replaceable(path: Path, output_type: OutputType) -> bool:
    """Return whether `path` is missing, an empty file, or an earlier output of `output_type`."""
    if not path.is_file():
        return not path.exists(follow_symlinks=False)
    if path.stat().st_size == 0:
        # mkstemp() creates an empty file. A lock file and a new run's metrics are also empty.
        return path.name != LOCK_FILE and not RunDirectory(path.parent).exists()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(re.search(pattern, content) is not None for pattern in output_type.patterns)


@contextlib.contextmanager
def write_output_file(path: Path, output_type: OutputType) -> Iterator[Path]:
    """Write `path` atomically, unless that would overwrite a file that td3 did not write.

    Args:
        path: The destination. A later change of the working directory does not affect it.
        output_type: The type of file that may be replaced.

    Yields:
        An absolute temporary path, which is renamed to `path` if the block succeeds.

    Raises:
        RunExistsError: If `path` exists and is not an earlier output of `output_type`.
    """
    if not is_replaceable(path, output_type):
        raise RunExistsError(
            f"{path} already exists and is not recognized as a {output_type.description} written "
            "by td3, so it was not replaced. Choose another output path, or remove it first."
        )
    with write_atomically(path.absolute()) as temporary_path:
        yield temporary_path
