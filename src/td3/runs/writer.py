"""Writes a run directory: from one process at a time, and never over another run.

checkpoint.npz is replaced atomically, and lists its replay chunks. Chunks are written before it and
removed after it, so a kill at any moment leaves one complete checkpoint.
"""

import contextlib
import importlib.metadata
import platform
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from td3.errors import RunError, RunExistsError
from td3.runs.archive import write_archive
from td3.runs.directory import FORMAT_VERSION, RunDirectory, write_json
from td3.runs.metrics import MetricsWriter
from td3.types import Array, MetricsRecord, StateDict
from td3.utils.files import TEMPORARY_PREFIX, is_missing_or_empty

CHUNK_BYTES = 8_000_000  # a full chunk is written once; only the newest is rewritten
LOCK_FILE = ".lock"
INITIALIZING_MARKER = ".unborn"  # in a directory that td3 created, until its first checkpoint
RECORDED_PACKAGES = ("keras-td3", "keras", "tensorflow", "jax", "gymnasium", "mujoco", "numpy")

ChunkRange = tuple[int, int]  # the first transition id, and one past the last


def check_directory_empty(path: Path) -> None:
    is_run = RunDirectory(path).exists()
    is_abandoned = (path / INITIALIZING_MARKER).exists() and not is_run
    if not (is_abandoned or is_missing_or_empty(path)):
        raise RunExistsError(
            f"{path} already contains {'another run' if is_run else 'other files'}, and td3 never "
            "overwrites. Name a new directory."
        )


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remark = " Its last checkpoint is intact." if RunDirectory(path).exists() else ""
        raise RunError(f"Cannot write {path}: {error.strerror or error}.{remark}") from None


def lock_directory(path: Path) -> filelock.BaseFileLock:
    """The operating system releases the lock when its process dies, so a kill needs no cleanup."""
    lock = filelock.FileLock(path / LOCK_FILE, blocking=False)
    with translate_write_errors(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RunError(f"Another process is writing {path}.") from None
    return lock


def get_package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def compute_chunk_ranges(
    insert_count: int, ring_size: int, pinned_count: int, row_bytes: int
) -> list[ChunkRange]:
    """Return ranges on a fixed grid that cover the pinned transitions, and then the latest ones.

    The oldest of those may begin with transitions that were overwritten, which loading skips.
    """

    def split_range(first_id: int, stop_id: int, length: int) -> list[ChunkRange]:
        return [(start, min(start + length, stop_id)) for start in range(first_id, stop_id, length)]

    max_length = max(1, CHUNK_BYTES // row_bytes)
    length = min(ring_size, max_length)
    first_id = pinned_count + max(0, insert_count - pinned_count - ring_size) // length * length
    pinned_ranges = split_range(0, min(pinned_count, insert_count), max_length)
    return pinned_ranges + split_range(first_id, insert_count, length)


class RunWriter(contextlib.AbstractContextManager["RunWriter"]):
    """Starts a run at an empty path, or continues one whose checkpoint is in `checkpoint_ids`."""

    def __init__(self, path: Path, checkpoint_ids: set[str]) -> None:
        self.directory, self.checkpoint_ids = RunDirectory(path.resolve()), checkpoint_ids
        self.metrics_writer = MetricsWriter(self.directory)
        self.saved_chunks: list[ChunkRange] = []
        self.saved_metadata: StateDict = {}
        if not (checkpoint_ids and self.directory.exists()):
            check_directory_empty(path)
            with translate_write_errors(path):
                path.mkdir(parents=True, exist_ok=True)
                (path / INITIALIZING_MARKER).touch()
        self.lock = lock_directory(self.directory.path)
        try:
            if self.directory.exists():
                header = self.directory.read_header()
                if header["id"] not in checkpoint_ids:
                    check_directory_empty(path)
                self.saved_chunks = [(start, stop) for start, stop in header["chunks"]]
                self.saved_metadata = self.directory.read_metadata()
        except RunError:
            self.lock.release()
            raise

    def write_checkpoint(
        self,
        metadata: StateDict,
        state: StateDict,
        chunks: list[ChunkRange],
        get_columns: Callable[[int, int], dict[str, Array]],
    ) -> None:
        directory, checkpoint_id, version = (
            self.directory,
            uuid.uuid4().hex,
            {"format": FORMAT_VERSION},
        )
        with translate_write_errors(directory.path):
            for chunk in set(chunks) - set(self.saved_chunks):
                write_archive(directory.get_chunk_file(*chunk), version | get_columns(*chunk))
            header = version | {"id": checkpoint_id, "chunks": chunks}
            write_archive(directory.checkpoint_file, header | state)
            self.checkpoint_ids.add(checkpoint_id)
            self.saved_chunks, metadata = chunks, version | metadata
            if any(
                self.saved_metadata.get(key) != metadata[key] for key in ("format", "env", "spaces")
            ):
                directory.metrics_file.touch()
                write_json(
                    directory.metadata_file, {"versions": get_package_versions(), **metadata}
                )
                self.saved_metadata = metadata
        self._remove_stale_files()

    def write_metrics(self, records: list[MetricsRecord]) -> None:
        with translate_write_errors(self.directory.path):
            self.metrics_writer.write_records(records)

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):  # a full disk was already reported
            self.metrics_writer.close()
        self.lock.release()

    def _remove_stale_files(self) -> None:
        """Remove outdated chunks and a killed writer's temporary files, but no file of the user."""
        directory = self.directory
        stale_files = {
            *directory.replay_directory.glob("*.npz"),
            directory.path / INITIALIZING_MARKER,
        }
        for file in (directory.checkpoint_file, directory.metadata_file, directory.metrics_file):
            stale_files.update(directory.path.glob(f"{TEMPORARY_PREFIX}*-{file.name}"))
        for file in stale_files - {directory.get_chunk_file(*chunk) for chunk in self.saved_chunks}:
            with contextlib.suppress(
                OSError
            ):  # if a reader has it open, the next checkpoint retries
                file.unlink()
