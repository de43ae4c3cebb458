"""The one reader of a run directory. It returns the current format, and executes nothing."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from td3.errors import RunError, TD3Error
from td3.runs import migrations
from td3.runs.archive import read_archive
from td3.types import Array, MetricsRecord, StateDict
from td3.utils.files import write_atomically

FORMAT_VERSION = 2
METADATA_KEYS = (
    "format",
    "preset",
    "seed",
    "settings",
    "env",
    "spaces",
    "dataset_summary",
    "dataset",
)


@contextlib.contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """A corrupt file can make a parser raise anything, and all of it means the same to the user."""
    try:
        yield
    except TD3Error:
        raise
    except Exception as error:
        raise RunError(
            f"{path} is corrupt or incomplete, and was not modified "
            f"({type(error).__name__}: {error})."
        ) from None


def get_format_version(content: StateDict, path: Path) -> int:
    """Return the format of one file. Archives of format 1 do not state it."""
    version: int = content.get("format", 1)
    if version > FORMAT_VERSION:
        raise RunError(
            f"{path} has format {version}, from a newer td3; this one reads up to format "
            f"{FORMAT_VERSION}. Upgrade keras-td3 to open it."
        )
    return version


def read_json(path: Path) -> StateDict:
    with translate_read_errors(path):
        content: StateDict = json.loads(path.read_bytes())
        get_format_version(content, path)
        return content


def write_json(path: Path, content: StateDict) -> None:
    with write_atomically(path) as temporary:
        text = json.dumps({"format": FORMAT_VERSION, **content}, indent=2)
        temporary.write_text(text + "\n", encoding="utf-8")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata_file = path / "run.json"
        self.checkpoint_file = path / "checkpoint.npz"
        self.metrics_file = path / "metrics.jsonl"
        self.replay_directory = path / "replay"
        self.tensorboard_directory = path / "tensorboard"

    def exists(self) -> bool:
        return self.metadata_file.is_file()

    def get_chunk_file(self, start_id: int, stop_id: int) -> Path:
        return self.replay_directory / f"{start_id:012d}-{stop_id:012d}.npz"

    def read_metadata(self) -> StateDict:
        if (self.path / "group.json").is_file() and not self.exists():
            raise RunError(f"{self.path} is a group of runs. Name one, such as {self.path}/seed-N.")
        if not self.exists():
            raise RunError(f"{self.path} is not a run: there is no {self.metadata_file}.")
        metadata = read_json(self.metadata_file)
        with translate_read_errors(self.metadata_file):
            if metadata["format"] == 1:
                metadata = migrations.migrate_metadata(metadata)
            return {key: metadata[key] for key in METADATA_KEYS}

    def read_checkpoint(self) -> StateDict:
        with translate_read_errors(self.checkpoint_file):
            state = read_archive(self.checkpoint_file)
            if get_format_version(state, self.checkpoint_file) == 1:
                state = migrations.migrate_checkpoint(state, self.read_metadata()["settings"])
            state["replay"].setdefault("pinned_count", 0)  # a dataset that shares the ring
            return state

    def read_header(self) -> StateDict:
        """Return the checkpoint's `id`, `chunks` and `progress`, without reading its arrays."""
        with translate_read_errors(self.checkpoint_file):
            state = read_archive(self.checkpoint_file, with_arrays=False)
            if get_format_version(state, self.checkpoint_file) == 1:
                return migrations.migrate_header(state)
            return {key: state[key] for key in ("id", "chunks", "progress")}

    def iterate_chunks(self, checkpoint: StateDict) -> Iterator[tuple[int, dict[str, Array]]]:
        """Yield the first transition id and the columns of each replay chunk, oldest first."""
        for start_id, stop_id in checkpoint["chunks"]:
            with translate_read_errors(file := self.get_chunk_file(start_id, stop_id)):
                columns = read_archive(file)
                get_format_version(columns, file)  # formats 1 and 2 have the same columns
            yield start_id, {name: rows for name, rows in columns.items() if name != "format"}

    def read_metrics(self) -> list[MetricsRecord]:
        """Return the complete lines of metrics.jsonl. A run in training may have a partial one."""
        with translate_read_errors(self.metrics_file):
            return [json.loads(line) for line in self.metrics_file.read_bytes().split(b"\n")[:-1]]
