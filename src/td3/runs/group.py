"""A group directory: one run for each of several seeds, and the request that they share."""

from pathlib import Path

from td3.errors import RunError
from td3.runs.archive import read_archive, write_archive
from td3.runs.directory import RunDirectory, read_json, translate_read_errors, write_json
from td3.runs.writer import check_directory_empty, translate_write_errors
from td3.types import StateDict

METADATA_KEYS = ("seeds", "env", "preset", "settings", "budget")
OPTIONAL_METADATA = {"dataset": None, "is_offline": False}  # absent in format 1


class GroupDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata_file = path / "group.json"
        self.dataset_file = path / "dataset.npz"

    def exists(self) -> bool:
        return self.metadata_file.is_file()

    def get_run_path(self, seed: int) -> Path:
        return self.path / f"seed-{int(seed)}"

    def create_directory(self, metadata: StateDict, dataset: StateDict | None = None) -> None:
        check_directory_empty(self.path)
        if dataset:
            with translate_write_errors(self.path):
                write_archive(self.dataset_file, dataset)
        self.write_metadata(metadata)

    def write_metadata(self, metadata: StateDict) -> None:
        with translate_write_errors(self.path):
            write_json(self.metadata_file, metadata)

    def read_metadata(self) -> StateDict:
        metadata = read_json(self.metadata_file)
        with translate_read_errors(self.metadata_file):
            return {key: metadata[key] for key in METADATA_KEYS} | {
                key: metadata.get(key, default) for key, default in OPTIONAL_METADATA.items()
            }

    def read_dataset(self) -> StateDict:
        """Return the copy of the dataset, for the seeds that have not started."""
        with translate_read_errors(self.dataset_file):
            return read_archive(self.dataset_file)


def list_runs(path: Path) -> list[Path]:
    """Return the runs that a group has started, or `path` itself if it is not a group."""
    group = GroupDirectory(path)
    if not group.exists():
        return [path]
    paths = map(group.get_run_path, group.read_metadata()["seeds"])
    runs = [run for run in paths if RunDirectory(run).exists()]
    if not runs:
        raise RunError(f"No seed of {path} has started yet.")
    return runs


def read_env_metadata(path: Path) -> StateDict | None:
    directory = GroupDirectory(path) if GroupDirectory(path).exists() else RunDirectory(path)
    metadata: StateDict | None = directory.read_metadata()["env"]
    return metadata
