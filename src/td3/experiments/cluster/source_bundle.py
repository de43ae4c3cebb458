"""Serializes the user's environment file and the Python files in its directory for a worker."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from td3.envs.factory import EnvFactory
from td3.envs.loading import parse_file_reference
from td3.envs.metadata import get_env_metadata, is_installed
from td3.errors import EnvError
from td3.runs.mirror import Files, write_files

MAX_BUNDLE_BYTES = 50_000_000
EXCLUDED_DIRECTORY_NAMES = {"site-packages", "node_modules", "__pycache__"}


class SourceBundle(NamedTuple):
    """What a worker without the driver's file system needs to create an environment.

    Attributes:
        env_factory: The factory itself if it needs none of the user's files, else None.
        entry_point: Otherwise "file.py:Name", relative to `files`.
        env_kwargs: The arguments of `entry_point`.
        files: The content of each file, by relative path.
        eval_bundle: The same for the validation environment, if there is one.
    """

    env_factory: EnvFactory | None
    entry_point: str
    env_kwargs: dict[str, Any]
    files: Files
    eval_bundle: "SourceBundle | None" = None

    def extract_files(self, directory: Path) -> EnvFactory:
        """Write the files into `directory`, and return a factory that imports them from there."""
        write_files(directory, self.files)
        factory = self.env_factory or EnvFactory(f"{directory}/{self.entry_point}", self.env_kwargs)
        if self.eval_bundle:
            factory.eval_factory = self.eval_bundle.extract_files(directory / "eval-env")
        return factory


def create_source_bundle(env_factory: EnvFactory) -> SourceBundle:
    """Bundle an environment. Only .py files are included, since others may hold data or secrets.

    Args:
        env_factory: The environment to send.

    Returns:
        The bundle. It has no files if the environment is a registered id or is installed.

    Raises:
        EnvError: If the files exceed `MAX_BUNDLE_BYTES`.
    """
    eval_bundle = (
        create_source_bundle(env_factory.eval_factory) if env_factory.eval_factory else None
    )
    metadata = get_env_metadata(EnvFactory(env_factory.env))
    file_and_name = parse_file_reference(metadata["name"]) if metadata else None
    if not file_and_name or is_installed(file_and_name[0].resolve()):
        return SourceBundle(env_factory, "", {}, {}, eval_bundle)
    env_file, attribute_name = file_and_name
    files = _read_python_files(env_file.resolve().parent)
    return SourceBundle(
        None, f"{env_file.name}:{attribute_name}", env_factory.kwargs, files, eval_bundle
    )


def _read_python_files(source_directory: Path) -> Files:
    files: Files = {}
    total_bytes = 0
    for directory, subdirectory_names, file_names in os.walk(source_directory):
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if name.isidentifier()
            and name not in EXCLUDED_DIRECTORY_NAMES
            and not Path(directory, name, "pyvenv.cfg").exists()
        ]
        for path in (Path(directory, name) for name in file_names if name.lower().endswith(".py")):
            files[path.relative_to(source_directory).as_posix()] = content = path.read_bytes()
            total_bytes += len(content)
            if total_bytes > MAX_BUNDLE_BYTES:
                raise EnvError(
                    f"The Python files under {source_directory} exceed the "
                    f"{MAX_BUNDLE_BYTES / 1e6:.0f} MB that can be sent to the cluster. Move the "
                    "environment to a directory of its own."
                )
    return files
