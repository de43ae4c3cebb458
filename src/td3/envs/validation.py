"""Calls user code, and validates the values that it returns."""

import logging
import re
import signal
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from td3.errors import EnvError, TrainingInterrupted
from td3.utils.signals import mark_interruptible

logger = logging.getLogger("td3")

FLOAT32_MAX = float(np.finfo(np.float32).max)
SCALAR_TYPES = {float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_}

GYMNASIUM_TEMPLATE = """\
Give the class the Gymnasium interface:
  class MyEnv(gymnasium.Env):
      observation_space = gymnasium.spaces.Box(low, high, shape)
      action_space = gymnasium.spaces.Box(low, high, shape)
      def reset(self, *, seed=None, options=None):
          super().reset(seed=seed)
          return observation, {}
      def step(self, action):
          return observation, reward, terminated, truncated, info"""

GYM_IMPORT_FIX = (
    "In its file, change `import gym` to `import gymnasium as gym`, and `from gym` to "
    "`from gymnasium`."
)
# The errors that Gymnasium's wrappers raise when they call an environment with the old API.
OLD_API_PATTERN = r"reset\(\) got an unexpected keyword argument '(seed|options)'|expected 5, got 4"


def suggest_fix(error: BaseException) -> str:
    """Return a sentence to append to `error` if it is typical of old Gym code, or else ""."""
    if isinstance(error, ModuleNotFoundError) and error.name == "gym":
        return f". The environment uses the old gym package. {GYM_IMPORT_FIX}"
    if re.search(OLD_API_PATTERN, str(error)):
        return f". The environment probably has the old Gym API. {GYMNASIUM_TEMPLATE}"
    return ""


@mark_interruptible
def call_user_code[T](description: str, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function`. If it raises or exits, raise EnvError with the cause and the location."""
    try:
        return function(*args, **kwargs)
    except TrainingInterrupted:
        raise
    except KeyboardInterrupt:  # AsyncVectorEnv re-raises the Ctrl-C that its workers received
        raise TrainingInterrupted(signal.SIGINT) from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        location = (
            f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        )
        raise EnvError(
            f"{description} raised {type(error).__name__}: {error}{location}{suggest_fix(error)}"
        ) from error


def close_env(env: Any) -> None:
    """Log an error in `env.close()`. Raising it would hide the error that ended training."""
    try:
        if hasattr(env, "close"):
            call_user_code("close()", env.close)
    except EnvError as error:
        logger.warning("The environment's %s", error)


def validate_scalar(name: str, value: Any) -> float:
    if type(value) not in SCALAR_TYPES:
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise EnvError(f"{name} must be one number, but is {value!r} of shape {array.shape}")
        value = array.item()
    if not -FLOAT32_MAX <= (number := float(value)) <= FLOAT32_MAX:
        raise EnvError(f"{name} is {value}")
    return number


def validate_flag(name: str, value: Any) -> bool:
    return value if type(value) is bool else bool(validate_scalar(name, value))


def extract_numeric_info(info: Any) -> dict[str, float]:
    """Return the entries of one environment's `info` that are a single number."""
    if not info or not (type(info) is dict or isinstance(info, Mapping)):
        return {}
    numbers = {}
    for key, value in info.items():
        if type(value) in SCALAR_TYPES or isinstance(value, float | int):
            numbers[str(key)] = float(value)
        elif (
            isinstance(value, np.ndarray | np.generic)
            and value.size == 1
            and value.dtype.kind in "biuf"
        ):
            numbers[str(key)] = float(value.item())
    return numbers
