"""A local copy of a run that trains on another machine. It is consistent at every moment."""

from collections.abc import Container
from pathlib import Path

from td3.errors import RunError
from td3.runs.directory import RunDirectory
from td3.runs.writer import lock_directory
from td3.utils.files import write_atomically

Files = dict[str, bytes | None]  # by relative path; None if the receiver already has the file


def read_files(path: Path, sent_names: Container[str] = ()) -> Files:
    """Return a run's files, ordered so that the checkpoint follows its replay chunks."""
    directory = RunDirectory(path)
    if not directory.exists():
        return {}
    files: Files = {}
    for file in directory.replay_directory.glob("*.npz"):
        name = file.relative_to(path).as_posix()
        files[name] = None if name in sent_names else file.read_bytes()
    for file in (
        directory.checkpoint_file,
        directory.metadata_file,
        directory.metrics_file,
        *directory.tensorboard_directory.glob("*"),
    ):
        files[file.relative_to(path).as_posix()] = file.read_bytes()
    return files


def write_files(path: Path, files: Files) -> None:
    for name, content in files.items():
        if not (path / name).resolve().is_relative_to(path.resolve()):
            raise RunError(f"Cannot write {name!r}, which is outside {path}.")
        if content is not None:
            with write_atomically(path / name) as temporary:
                temporary.write_bytes(content)


class RunMirror:
    def __init__(self, path: Path) -> None:
        self.directory = RunDirectory(path)
        self.lock = lock_directory(path) if self.directory.exists() else None
        self.received_count = 0

    def receive_files(self, files: Files) -> None:
        directory, path = self.directory, self.directory.path
        if self.lock:
            write_files(path, files)
            for subdirectory in (directory.replay_directory, directory.tensorboard_directory):
                for file in subdirectory.glob("*"):
                    if file.relative_to(path).as_posix() not in files:
                        file.unlink()
        elif files:
            with write_atomically(path) as temporary:
                write_files(temporary, files)
            self.lock = lock_directory(path)
        self.received_count += 1

    def close(self) -> None:
        if self.lock:
            self.lock.release()
