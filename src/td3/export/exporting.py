"""Writes an export to a temporary path, verifies it against `predict`, and then renames it."""

import importlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from td3.errors import ExportError, RunExistsError
from td3.export.controller import Controller
from td3.export.metadata import create_metadata
from td3.export.policy import TrainedPolicy
from td3.export.verification import (
    TOLERANCE,
    SequenceRunner,
    check_export_error,
    check_rounding_error,
    sample_sequences,
)
from td3.output_files import OutputType, write_output_file
from td3.runs.directory import RunDirectory
from td3.types import Array
from td3.utils.files import is_missing_or_empty, write_atomically
from td3.utils.formatting import format_unknown_name

FORMATS = {"onnx": ".onnx", "litert": ".tflite", "savedmodel": "", "c": ".h"}


class Exporter(Protocol):
    """The interface of the module that implements a format."""

    RUNTIME_NAME: str
    OUTPUT_TYPE: OutputType | None  # None if the export is a directory

    def write_model(self, controller: Controller, path: Path, name: str) -> str:
        """Write `controller` to `path` under the identifier `name`, and describe its usage."""

    def load_model(self, controller: Controller, path: Path, name: str) -> SequenceRunner | None:
        """Load the export at `path`, or return None if its runtime is not installed."""


class ExportResult(NamedTuple):
    """The result of an export.

    Attributes:
        path: The absolute path of the file or directory.
        format: A key of `FORMATS`.
        error: The largest difference from `predict`, as a fraction of the action range, or None
            if the export was not verified.
        summary: A description to print.
    """

    path: Path
    format: str
    error: float | None
    summary: str


def export(
    trained: TrainedPolicy, path: Path, format: str | None, fallback_action: Any = None
) -> ExportResult:
    """Export a policy. If this raises, `path` is unchanged.

    Args:
        trained: The policy, and the observations on which to verify the export.
        path: The destination. Only an earlier export in the same file format is replaced.
        format: A key of `FORMATS`, or None to infer it from the suffix of `path`.
        fallback_action: The action for a rejected input, or None to hold the last valid action.

    Returns:
        The path, the format and the verification error.

    Raises:
        ExportError: If `fallback_action` is not in the action space, the format cannot represent
            the policy, the export differs from `predict` by more than the tolerance, or `path`
            cannot be written or must not be replaced.
    """
    path = path.absolute()  # an extractor's custom layers may change the working directory
    format = resolve_format(path, format)
    exporter = cast(Exporter, importlib.import_module(f"td3.export.{format}"))
    if not all(
        np.isfinite(weight).all() for node in trained.graph.nodes for weight in node.weights
    ):
        raise ExportError("The policy's weights contain NaN or infinity, so it was not exported.")
    controller = Controller.from_policy(trained, fallback_action)
    sequences = sample_sequences(controller)
    rounding_error = check_rounding_error(trained, sequences)
    try:
        with open_destination(path, exporter.OUTPUT_TYPE) as temporary_path:
            usage = exporter.write_model(controller, temporary_path, path.stem)
            error, verification = verify_model(
                exporter, controller, temporary_path, path.stem, sequences
            )
    except RunExistsError as cause:
        raise ExportError(str(cause)) from None
    except OSError as cause:
        raise ExportError(f"Cannot write {path}: {cause.strerror or cause}.") from None
    byte_count = sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
    lines = [f"Wrote {path} ({byte_count / 1000:,.0f} kB). {usage}", verification]
    if rounding_error > TOLERANCE:
        lines.append(
            "Rounding the environment's float64 observations to the export's float32 input changes "
            f"the action by up to {rounding_error:.1e} of its range."
        )
    lines.append(
        describe_guard(controller, holds_action=format == "c" or trained.interface.is_stateful)
    )
    error = None if error is None else max(error, rounding_error)
    return ExportResult(path, format, error, "\n".join(lines))


def describe_guard(controller: Controller, holds_action: bool) -> str:
    metadata = create_metadata(controller)
    if fallback_action := metadata["fallback_action"]:
        return f"An invalid input gives the fallback action {fallback_action}."
    held_action = "the last valid action or, before there is one, " * holds_action
    return (
        f"An invalid input gives {held_action}{metadata['initial_action']}. Set fallback_action "
        "(--fallback-action) to choose another."
    )


def resolve_format(path: Path, format: str | None) -> str:
    if format is None:
        formats_by_suffix = {suffix: name for name, suffix in FORMATS.items()}
        if path.suffix.lower() not in formats_by_suffix:
            raise ExportError(
                f"Cannot infer the format from the suffix {path.suffix!r}. Use one of "
                f"{', '.join(filter(None, formats_by_suffix))}, or set format (--format) to one of "
                f"{', '.join(FORMATS)}."
            )
        return formats_by_suffix[path.suffix.lower()]
    if format not in FORMATS:
        raise ExportError(format_unknown_name("format", format, FORMATS))
    return format


def open_destination(path: Path, output_type: OutputType | None) -> AbstractContextManager[Path]:
    """Return the context in which to write a file, or a directory if `output_type` is None."""
    if output_type:
        return write_output_file(path, output_type)
    # A run's replay directory may be empty, but the next checkpoint writes to it.
    if not is_missing_or_empty(path) or (path.exists() and RunDirectory(path.parent).exists()):
        raise ExportError(
            f"{path} already exists, and a SavedModel needs a new directory. Choose another "
            "output path, or remove it first."
        )
    return write_atomically(path)


def verify_model(
    exporter: Exporter, controller: Controller, path: Path, name: str, sequences: Array
) -> tuple[float | None, str]:
    """Return the export's largest error, or None if it cannot be run, and a description."""
    if not sequences.size:
        return None, "Not checked, because the agent has no stored observations."
    run_sequences = exporter.load_model(controller, path, name)
    if not run_sequences:
        return None, f"Not checked, because {exporter.RUNTIME_NAME} is not installed."
    error = check_export_error(run_sequences, controller.trained, sequences)
    step_count, episode_count, _ = sequences.shape
    return error, (
        f"Checked with {exporter.RUNTIME_NAME} against predict on {episode_count} sequences of "
        f"{step_count} real observations: the largest difference is {error:.1e} of the action "
        "range."
    )
