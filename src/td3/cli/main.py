"""Runs a subcommand, and converts an abnormal end into a message and an exit status."""

import faulthandler
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from td3.cli.parser import parse_arguments
from td3.errors import TD3Error, TrainingInterrupted


class ConsoleHandler(logging.Handler):
    """Looks up the stream for each record, because the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        stream = sys.stdout if record.name == "td3.device" else sys.stderr  # With the progress.
        print(prefix + record.getMessage(), file=stream, flush=True)


def run_command(argv: Sequence[str]) -> int:
    """Run the subcommand in `argv`.

    Returns:
        The exit status: 0 on success, 1 on an error, and 128 plus the number of a stop signal.

    Raises:
        SystemExit: From argparse, for --help, --version or a usage error.
    """
    try:
        arguments = parse_arguments(argv)
    except TD3Error as error:
        return _report_failure(error)
    module_name, _, function_name = arguments.handler.partition(":")
    try:
        module = importlib.import_module(f"td3.cli.commands.{module_name}")
        return int(getattr(module, function_name)(arguments) or 0)
    except (TD3Error, KeyboardInterrupt, SystemExit) as error:
        return _report_failure(error)


def main() -> NoReturn:
    """The entry point of the td3 command."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    faulthandler.enable()  # Print a traceback if a simulator crashes in native code.
    logger = logging.getLogger("td3")
    logger.addHandler(ConsoleHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # TensorFlow may add a handler to the root logger.
    try:
        exit_status = run_command(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # As in `td3 presets default | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        exit_status = 1
    sys.exit(exit_status)


def _report_failure(error: BaseException) -> int:
    """Print `error` and its notes, and return the exit status."""
    message, exit_status = f"Error: {error}", 1
    if isinstance(error, SystemExit):  # td3 never raises it, so it comes from the user's code.
        message = (
            f"Error: The environment or other user code called sys.exit({error.code!r}) before "
            "the command finished. Remove that call, or raise an exception instead."
        )
    elif isinstance(error, KeyboardInterrupt):
        number = error.signal_number if isinstance(error, TrainingInterrupted) else signal.SIGINT
        message, exit_status = f"Interrupted by {signal.Signals(number).name}.", 128 + number
    print(message, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    return exit_status
