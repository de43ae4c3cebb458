"""Errors that a user can act on. The command prints them as one message, without a traceback."""

import importlib
from types import ModuleType


class TD3Error(Exception):
    """The base class of every error that td3 raises deliberately."""


class SettingError(TD3Error, ValueError):
    """A setting, preset, argument or settings file is invalid."""


class EnvError(TD3Error, ValueError):
    """An environment cannot be created, is unsupported, raised, or returned an invalid value."""


class DatasetError(TD3Error, ValueError):
    """An offline dataset is unreadable or ambiguous."""


class RunError(TD3Error):
    """A run directory cannot be read or written."""


class RunExistsError(RunError, FileExistsError):
    """Writing would overwrite existing files."""


class DivergedError(TD3Error):
    """An update produced non-finite values."""


class ExportError(TD3Error):
    """A policy cannot be exported, or the export's actions differ from `predict`."""


class MissingExtraError(TD3Error, ImportError):
    """An optional dependency is not installed."""


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training while the agent's state was consistent, so it can be saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise MissingExtraError with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name} is not installed. Install it with: pip install "keras-td3[{extra}]"'
        ) from error
