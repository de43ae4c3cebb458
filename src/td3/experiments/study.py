"""A study on disk: Optuna's SQLite database, and the signature that identifies the study."""

import contextlib
import dataclasses
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from td3.config.validation import convert_to_builtin
from td3.errors import RunError, import_optional
from td3.experiments.jobs import complete_stored_settings
from td3.runs.directory import translate_read_errors
from td3.runs.writer import check_directory_empty, lock_directory, translate_write_errors
from td3.types import StateDict

SIGNATURE_FORMAT = 2
SIGNATURE_ATTRIBUTE = "signature"
FORMAT_1_ATTRIBUTE = "question"
MIN_TRIALS_BEFORE_PRUNING = 4

# Settings whose automatic value depends on other settings, with the names of those.
DERIVED_SETTINGS = {
    "n_steps_need_ends": {"n_steps"},
    "max_exploration_noise": {"exploration_noise"},
    "updates_per_step": {"n_envs"},
    "batch_size": {"n_envs"},
    "learning_starts": {"n_envs"},
    "buffer_size": {"n_envs"},
    "value_bounds": {"n_atoms"},
    "value_clamp": {"n_atoms"},
    "xla": {"hidden_sizes", "critic_width_factor", "embedding_size", "history_length"},
    "block_size": {
        "n_envs",
        "batch_size",
        "policy_delay",
        "hidden_sizes",
        "critic_width_factor",
        "embedding_size",
        "history_length",
    },
}


@dataclasses.dataclass(frozen=True)
class StudyArguments:
    """The arguments of `tune` that determine its trials. The field names are stored keys.

    As requested, `settings` has only the user's overrides, and `steps` and `space` are None if
    they were omitted. As resolved, every setting and field has a value.
    """

    env: StateDict | None
    preset: str
    settings: dict[str, Any]
    steps: int | None
    seeds_per_trial: int
    space: dict[str, Any] | None
    dataset: str | None = None  # the fingerprint of its transitions


@dataclasses.dataclass(frozen=True)
class StudySignature:
    """The identity of a study, and the values that it trains with.

    Attributes:
        requested: What the user asked for. None in a study from format 1, which did not store it.
        resolved: The request with the defaults and preset values at the study's creation.
    """

    requested: StudyArguments | None
    resolved: StudyArguments

    def find_mismatches(self, request: StudyArguments) -> list[str]:
        """Describe each value in `request` that differs from this study's."""
        actual = _flatten_arguments(request)
        if self.requested:
            expected = _flatten_arguments(self.requested)
            names = list(expected | actual)
        else:  # Any value that the request omits may have been a default.
            expected = _flatten_arguments(self.resolved)
            names = [name for name, value in actual.items() if value is not None]
        return [
            f"{name} was {_format_value(expected.get(name))}, now {_format_value(actual.get(name))}"
            for name in names
            if expected.get(name) != actual.get(name)
        ]

    def get_trial_overrides(self, sampled_settings: dict[str, Any]) -> dict[str, Any]:
        """Return the resolved settings with `sampled_settings` applied.

        A derived setting that depends on a sampled one is omitted unless the user fixed it, so
        that it is derived again, as it would be for `td3 train` with the same flags.
        """
        fixed_names = self.requested.settings if self.requested else ()
        return {
            name: value
            for name, value in self.resolved.settings.items()
            if name in fixed_names or DERIVED_SETTINGS.get(name, set()).isdisjoint(sampled_settings)
        } | sampled_settings


@contextlib.contextmanager
def open_study(directory: Path) -> Iterator[Any]:
    """Open or create the Optuna study in `directory`, and lock it.

    Args:
        directory: An absolute path.

    Raises:
        RunError: If `directory` contains other files, or another process is using the study.
    """
    optuna = import_optional("optuna", extra="tune")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    database = directory / "study.db"
    if not database.exists():
        check_directory_empty(directory)
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            database.touch()
    with contextlib.ExitStack() as stack:
        stack.callback(lock_directory(directory).release)
        with translate_read_errors(database):
            # The URL only selects the dialect. A path in it would be split at "?" and unquoted.
            storage = optuna.storages.RDBStorage(
                "sqlite:///study.db",
                {"creator": lambda: sqlite3.connect(database, check_same_thread=False)},
            )
            stack.callback(storage.engine.dispose)
            study = optuna.create_study(
                storage=storage,
                study_name="td3",
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(n_startup_trials=MIN_TRIALS_BEFORE_PRUNING),
                load_if_exists=True,
            )
        yield study


def load_or_store_signature(
    study: Any, directory: Path, requested: StudyArguments, resolved: StudyArguments
) -> StudySignature:
    """Return the signature that a study trains with.

    A new or migrated signature is written in one SQLite transaction, so a kill loses nothing.

    Args:
        study: An open Optuna study.
        directory: The study's directory, for error messages.
        requested: The user's arguments.
        resolved: Their resolved values, which only a new study uses.

    Raises:
        RunError: If the study was created with other arguments, is corrupt, or has a newer format.
    """
    with translate_read_errors(directory):
        signature = _read_signature(study.user_attrs, directory)
    if not signature:
        signature = StudySignature(requested, resolved)
    elif mismatches := signature.find_mismatches(requested):
        raise RunError(
            f"{directory} contains a study with other settings: {'; '.join(mismatches)}. "
            "Repeat its arguments, or choose a new output directory."
        )
    if SIGNATURE_ATTRIBUTE not in study.user_attrs:
        stored = {"format": SIGNATURE_FORMAT, **_convert_to_json_types(signature)}
        study.set_user_attr(SIGNATURE_ATTRIBUTE, stored)
    return signature


def _read_signature(attributes: dict[str, Any], directory: Path) -> StudySignature | None:
    if stored := attributes.get(SIGNATURE_ATTRIBUTE):
        if stored["format"] > SIGNATURE_FORMAT:
            raise RunError(
                f"{directory} has format {stored['format']}, but this td3 reads up to "
                f"{SIGNATURE_FORMAT}. Upgrade keras-td3 to open it."
            )
        requested = StudyArguments(**stored["requested"]) if stored["requested"] else None
        resolved = StudyArguments(**stored["resolved"])
    elif FORMAT_1_ATTRIBUTE in attributes:  # A JSON list, in the order of the fields.
        requested, resolved = None, StudyArguments(*json.loads(attributes[FORMAT_1_ATTRIBUTE]))
    else:
        return None
    settings = complete_stored_settings(resolved.settings)
    return StudySignature(requested, dataclasses.replace(resolved, settings=settings))


def _convert_to_json_types(instance: StudyArguments | StudySignature) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dataclasses.asdict(instance), default=convert_to_builtin)))


def _flatten_arguments(arguments: StudyArguments) -> dict[str, Any]:
    values = _convert_to_json_types(arguments)
    settings: dict[str, Any] = values.pop("settings")
    return values | settings


def _format_value(value: Any) -> str:
    return "not given" if value is None else json.dumps(value)
