"""Forwards warnings from a Ray worker to the driver, together with the results of its calls."""

import logging


class WarningCollector(logging.Handler):
    """Stores this process's td3 warnings and Python warnings, from its construction on."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: list[str] = []
        logging.captureWarnings(True)
        for logger_name in ("td3", "py.warnings"):
            logging.getLogger(logger_name).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage().rstrip())

    def pop_messages(self) -> list[str]:
        """Remove and return the stored messages."""
        messages, self._messages = self._messages, []
        return messages


def log_remote_warnings(worker_name: str, messages: list[str]) -> None:
    """Log `messages` on the driver, each prefixed with `worker_name`."""
    for message in messages:
        logging.getLogger("td3").warning("%s: %s", worker_name, message)
