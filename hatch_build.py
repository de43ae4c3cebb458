"""Stops a build on a Python version that has no TensorFlow, before the resolver reports it."""

import platform
import sys
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class PythonVersionCheck(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        if sys.version_info[:2] > (3, 14):
            sys.exit(
                f"keras-td3 needs Python 3.14, because TensorFlow has no build for Python "
                f"{platform.python_version()}. Create the environment with `python3.14 -m venv "
                ".venv` or `uv venv --python 3.14`."
            )
