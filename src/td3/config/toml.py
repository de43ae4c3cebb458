"""Reading and writing settings as TOML."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from td3.config.validation import convert_to_builtin
from td3.errors import SettingError
from td3.utils.files import write_atomically


def read_settings(path: Path) -> dict[str, Any]:
    """Read a settings file. Keys are case-insensitive, and may use dashes for underscores."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingError(
            f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8."
        ) from None
    except tomllib.TOMLDecodeError as error:
        match = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(match[1]) - 1] if match else text.rstrip().rpartition("\n")[2]
        raise SettingError(
            f"{path} is not valid TOML: {error}, in {line!r}. Write UTF-8 text with lines "
            'such as: gamma = 0.99, layer_norm = true, noise_kind = "pink", # a comment'
        ) from None
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in settings:
            raise SettingError(f"{path} sets {name} twice.")
        settings[name] = value
    return settings


def format_toml_line(name: str, value: Any) -> str:
    return f"{name} = {format_toml_value(value)}"


def format_toml_value(value: Any) -> str:
    value = convert_to_builtin(value)
    if isinstance(value, Mapping):  # TOML has no null, so such a key is omitted
        pairs = (
            format_toml_line(format_toml_value(key), item)
            for key, item in value.items()
            if item is not None
        )
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_toml_value, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def write_settings(path: Path, settings: Mapping[str, Any], heading: str) -> None:
    lines = [f"# {heading}", *(format_toml_line(*item) for item in settings.items())]
    with write_atomically(path) as temporary:
        temporary.write_text("\n".join(lines) + "\n", encoding="utf-8")
