"""The directory that `td3 train` or `td3 resume` writes, and the commands suggested for it."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from td3.cli.common import format_command
from td3.envs.metadata import get_rejection_reason, select_eval_metadata
from td3.errors import EnvError, RunError
from td3.runs.directory import RunDirectory
from td3.runs.group import GroupDirectory, list_runs, read_env_metadata
from td3.training.assessment import describe_learning_failure
from td3.training.history import MetricsHistory
from td3.utils.files import convert_to_path

SUGGESTED_EXTRA_STEPS = 20_000


class OutputDirectory:
    """A run's or group's directory. Construct it before user code can call `os.chdir`.

    Attributes:
        display_path: The path as the user typed it, for messages.
        path: The absolute path, for file access.
    """

    def __init__(self, display_path: Path, arguments: argparse.Namespace) -> None:
        self.display_path, self.path = display_path, convert_to_path(display_path).resolve()
        self._arguments, self._working_directory = arguments, Path.cwd()

    def is_resumable(self) -> bool:
        """Return whether the directory contains a run or a group."""
        return RunDirectory(self.path).exists() or GroupDirectory(self.path).exists()

    def is_offline_run(self) -> bool:
        """Return whether the directory contains runs that have never had an environment."""
        run, group = RunDirectory(self.path), GroupDirectory(self.path)
        if group.exists():
            return bool(group.read_metadata()["is_offline"])
        return run.exists() and bool(run.read_header()["progress"]["is_offline"])

    @contextlib.contextmanager
    def add_resume_hint_on_error(self) -> Iterator[None]:
        """Add the `td3 resume` command as a note to an error that leaves a checkpoint."""
        try:
            yield
        except (EnvError, RunError, KeyboardInterrupt, SystemExit) as error:
            if self.is_resumable():
                ray_flag = ["--ray", self._arguments.ray] if self._arguments.ray else []
                flags = [*self._get_env_flag(), *ray_flag]
                command = format_command("resume", self.display_path, *flags)
                error.add_note(f"To resume from the last checkpoint:\n  {command}")
            raise

    def print_next_commands(self) -> None:
        """Print any failures, and the commands that evaluate, report on, export and extend it."""
        failures = list(self._describe_failures())
        for failure in failures:
            print(failure)
        path, env_flag = self.display_path, self._get_env_flag()
        dataset_flag = ["--dataset", getattr(self._arguments, "dataset", None) or "DATASET"]
        eval_flag = dataset_flag if self.is_offline_run() else self._get_env_flag(for_eval=True)
        commands = [format_command("eval", path, *eval_flag), format_command("report", path)]
        if RunDirectory(self.path).exists() and not failures:
            commands.append(format_command("export", path, "--out", "policy.onnx"))
        commands.append(format_command("resume", path, *env_flag, "--steps", SUGGESTED_EXTRA_STEPS))
        print("\n  ".join([f"Saved in {path}. Next:", *commands]))

    def _describe_failures(self) -> Iterator[str]:
        """Describe each run that has not learned, or whose best policy violates a constraint."""
        for path in list_runs(self.path):
            run, history = RunDirectory(path), MetricsHistory()
            checkpoint, settings = run.read_checkpoint(), run.read_metadata()["settings"]
            history.set_state(checkpoint["history"])
            prefix, episode_count = (
                "" if path == self.path else f"{path.name}: ",
                settings["eval_episodes"],
            )
            if failure := describe_learning_failure(history, episode_count):
                yield prefix + failure
            if (best := checkpoint["best_policy"]) and (count := best["score"]["violation_count"]):
                yield (
                    f"{prefix}The best policy still violates a constraint, in {count} of "
                    f"{episode_count} evaluation episodes. `td3 eval` shows by how much."
                )

    def _get_env_flag(self, for_eval: bool = False) -> list[str]:
        """Return the --env flag, unless a later command would trust the recorded environment."""
        env = (for_eval and self._arguments.eval_env) or self._arguments.env
        if not env:
            return []
        metadata = read_env_metadata(self.path)
        if for_eval:
            metadata = select_eval_metadata(metadata, None)
        with contextlib.chdir(self._working_directory):
            is_trusted = metadata and not get_rejection_reason(metadata["name"], self.path)
        return [] if is_trusted else ["--env", env]
