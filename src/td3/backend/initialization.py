"""Imports the framework with the process-wide options that it reads only once."""

import contextlib
import gc
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from td3.backend.deferred_imports import defer_imports
from td3.errors import MissingExtraError, SettingError, import_optional
from td3.utils.resources import get_cpu_count

# An update has up to four independent products at a time, which occupy fewer cores already.
MIN_SPLIT_CPU_COUNT, MIN_SPLIT_LAYER_SIZE = 8, 2**26

# These are defaults: a variable that the user has set takes precedence.
TENSORFLOW_OPTIONS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # The layers are too small to split across threads. Whole operations run in parallel instead,
    # which also makes results independent of the core count.
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


@contextlib.contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discard the start-up messages of oneDNN, CUDA and LiteRT, which ignore the log level."""
    stderr_descriptor = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null_file:
            os.dup2(null_file.fileno(), 2)
        yield
    finally:
        os.dup2(stderr_descriptor, 2)
        os.close(stderr_descriptor)


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Imports and tracing create many long-lived objects, and scanning them takes seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def choose_thread_count(layer_size: int) -> None:
    """Split large matrix products across threads if there are cores to spare.

    Args:
        layer_size: The batch size times the square of the widest layer's width.
    """
    if layer_size >= MIN_SPLIT_LAYER_SIZE and (cpu_count := get_cpu_count()) >= MIN_SPLIT_CPU_COUNT:
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(cpu_count // 2))


def import_framework(name: str) -> ModuleType:
    for option, value in TENSORFLOW_OPTIONS.items():
        os.environ.setdefault(option, value)
    if name in sys.modules:
        return importlib.import_module(name)
    uses_jax = name == "keras" and os.environ.get("KERAS_BACKEND") == "jax"
    unused_packages = ["matplotlib"] if uses_jax else ["matplotlib", "jax", "scipy"]
    with pause_garbage_collection(), suppress_native_stderr(), defer_imports(unused_packages):
        module = importlib.import_module(name)
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.config.list_physical_devices()  # logs a CUDA error if there is no GPU
        gc.freeze()
    return module


def initialize_backend() -> str:
    """Import Keras, and return the name of its backend."""
    if "keras" in sys.modules:
        name: str = import_framework("keras").backend.backend()
    else:
        name = os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if name not in ("tensorflow", "jax"):
        raise SettingError(f"KERAS_BACKEND must be tensorflow or jax; got {name!r}.")
    if name == "jax":
        import_optional("jax", extra="jax")
        if importlib.util.find_spec("tensorflow"):  # Keras would import it later, with its messages
            import_framework("tensorflow")
    elif not importlib.util.find_spec("tensorflow"):
        raise MissingExtraError(
            "tensorflow is not installed. Install it, or set KERAS_BACKEND=jax."
        )
    import_framework("keras")
    return name
