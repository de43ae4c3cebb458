"""Defers termination signals until the agent's state is consistent and can be saved.

The state is consistent between two steps, and while a function marked `mark_interruptible` runs.
If such a function hangs, a watchdog thread interrupts it.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import psutil

from td3.errors import TrainingInterrupted

logger = logging.getLogger("td3")

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
SIGINT_DEBOUNCE_SECONDS = 0.5  # `timeout` and some launchers deliver one Ctrl-C twice
STEP_TIMEOUT_SECONDS = 2.0  # how long the current step may continue after a signal

_interruptible_code: set[CodeType] = set()
_active_handlers: list["SignalHandler"] = []


def mark_interruptible[F: Callable[..., Any]](function: F) -> F:
    """Declare that TrainingInterrupted may be raised anywhere within `function`."""
    _interruptible_code.add(function.__code__)
    return function


def is_interruptible(frame: FrameType | None) -> bool:
    while frame and frame.f_code not in _interruptible_code:
        frame = frame.f_back
    return frame is not None


class SignalHandler:
    """Records the first signal. `save` is called from the watchdog if native code hangs."""

    def __init__(self, save: Callable[[], None] | None) -> None:
        self.save = save
        self.signal_number: int | None = None
        self.first_signal_time = 0.0
        self.has_timed_out = False
        self.previous_handlers: dict[int, Any] = {}
        self.previous_wakeup_fd = -1
        self.finished = threading.Event()

    def raise_if_signaled(self) -> None:
        if self.signal_number:
            raise TrainingInterrupted(self.signal_number)

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number, self.first_signal_time = signal_number, time.monotonic()
        is_repeated = time.monotonic() - self.first_signal_time > SIGINT_DEBOUNCE_SECONDS
        if (is_repeated or self.has_timed_out) and is_interruptible(frame):
            self.raise_if_signaled()
        if is_repeated and signal_number == signal.SIGINT and not self.has_timed_out:
            raise KeyboardInterrupt

    def run_watchdog(self, wakeup_socket: socket.socket) -> None:
        """Python handlers do not run during a native call, but the wakeup socket is written."""
        if not (signal_number := self._receive_signal(wakeup_socket)) or not self._wait_for_hang():
            return
        self.has_timed_out = True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal_number)
            self._receive_signal(wakeup_socket)
        if not self.save or not self._wait_for_hang():
            return
        self.save()
        logger.warning("The environment does not return from native code. The run is saved.")
        if signal_number == signal.SIGINT:  # the call may only be slow, and this may be a notebook
            logger.warning("Press Ctrl-C again to exit.")
            if not self._receive_signal(wakeup_socket):
                return
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        os._exit(128 + signal_number)

    def restore_handlers(self) -> None:
        signal.set_wakeup_fd(self.previous_wakeup_fd)
        for signal_number, handler in self.previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)

    def _receive_signal(self, wakeup_socket: socket.socket) -> int | None:
        while data := wakeup_socket.recv(1):
            if data[0] in self.previous_handlers:
                return data[0]
        return None

    def _wait_for_hang(self) -> bool:
        """Return True once a timeout ends within an interruptible call, or False on finishing."""
        while not self.finished.wait(STEP_TIMEOUT_SECONDS):
            if is_interruptible(sys._current_frames().get(threading.main_thread().ident or 0)):
                return True
        return False


@contextlib.contextmanager
def defer_signals(
    signal_numbers: Sequence[int] = STOP_SIGNALS, save: Callable[[], None] | None = None
) -> Iterator[Callable[[], None]]:
    """Yield a function that raises TrainingInterrupted once one of the signals has arrived.

    A second Ctrl-C raises at once. A signal that is ignored, as under `nohup`, stays ignored.

    Args:
        signal_numbers: The signals to defer. Outside the main thread, none is deferred.
        save: Saves the run from another thread while the main thread is blocked in native code.
    """
    handler = SignalHandler(save)
    if threading.current_thread() is not threading.main_thread():
        yield handler.raise_if_signaled
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    handler.previous_wakeup_fd = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    handler.previous_handlers = {
        number: signal.signal(number, handler.handle_signal)
        for number in signal_numbers
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN
    }
    _active_handlers.append(handler)
    watchdog = threading.Thread(target=handler.run_watchdog, args=(receiver,), daemon=True)
    watchdog.start()
    with receiver, sender:
        try:
            yield handler.raise_if_signaled
        finally:
            handler.finished.set()
            sender.shutdown(socket.SHUT_WR)
            watchdog.join()
            _active_handlers.remove(handler)
            handler.restore_handlers()


def _restore_handlers_after_fork() -> None:
    """A forked environment worker must not inherit handlers that make it ignore SIGTERM."""
    while _active_handlers:
        _active_handlers.pop().restore_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_handlers_after_fork)
