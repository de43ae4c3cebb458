"""Parses flag values, and derives a flag from the declaration of each setting."""

import argparse
import json
import re
from dataclasses import Field
from typing import Any

from td3.config.schema import SETTING_GROUPS, SETTINGS
from td3.config.validation import STRINGS, get_choices

COMMON_SETTINGS = [
    "gamma",
    "history_length",
    "action_rate_limit",
    "constraints",
    "hidden_sizes",
    "exploration_noise",
    "learning_starts",
    "n_envs",
    "subprocesses",
    "eval_episodes",
]
MAX_SEED_RANGE_LENGTH = 10_000
BOOLEAN_STRINGS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


def parse_number(text: str) -> Any:
    """Parse 5, 1e6 or 1_000_000. Other text is returned as is, for validation to reject."""
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return text


def parse_boolean(text: str) -> bool | str:
    """Parse a key of `BOOLEAN_STRINGS`. Other text is returned as is, for validation to reject."""
    return BOOLEAN_STRINGS.get(text.lower(), text)


def parse_json_object(text: str) -> dict[str, Any]:
    """Parse a JSON object, or raise `argparse.ArgumentTypeError`."""
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(
            f"""must be a JSON object, such as '{{"g": 9.81}}'; got {text}"""
        )
    return value


def parse_seeds(text: str) -> list[int]:
    """Parse comma-separated seeds and inclusive ranges, or raise `argparse.ArgumentTypeError`."""
    seeds: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", item.strip())
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(seed_range) <= MAX_SEED_RANGE_LENGTH:
            raise argparse.ArgumentTypeError(
                f"must be up to {MAX_SEED_RANGE_LENGTH:,} seeds, such as 0-4 or 1,5,9; got {text}"
            )
        seeds.extend(seed_range)
    return seeds


class NumberListAction(argparse.Action):
    """Stores a list of numbers that is written as 64 64, 64,64 or [64, 64]."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        tokens = re.findall(r"[^\s,\[\]()]+", " ".join(values))
        setattr(namespace, self.dest, [parse_number(token) for token in tokens])


class TextListAction(argparse.Action):
    """Stores a list of strings that is written as a b or a,b. Brackets protect a comma: x[0, 1]."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        items = (item for text in values for item in re.split(r",(?![^\[(]*[\])])", text))
        setattr(namespace, self.dest, [item.strip() for item in items if item.strip()])


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag per setting: the common ones first, and then one help section per group."""
    groups = {"Common settings": COMMON_SETTINGS} | {
        f"Settings: {title}": [name for name in names if name not in COMMON_SETTINGS]
        for title, names in SETTING_GROUPS.items()
    }
    for title, names in groups.items():
        section = parser.add_argument_group(title)
        for name in names:
            section.add_argument(
                "--" + name.replace("_", "-"),
                help=SETTINGS[name].metadata["help"].replace("%", "%%"),
                **_get_flag_options(SETTINGS[name]),
            )


def _get_flag_options(field: Field[Any]) -> dict[str, Any]:
    if field.type is bool:
        return {"type": parse_boolean, "nargs": "?", "const": True, "metavar": "true|false"}
    if field.type == STRINGS:
        return {"nargs": "+", "action": TextListAction, "metavar": "TEXT"}
    if get_choices(field):
        return {"metavar": "|".join(get_choices(field))}
    if field.type in (int, float):
        return {"type": parse_number, "metavar": "N" if field.type is int else "X"}
    return {"nargs": "+", "action": NumberListAction, "metavar": "N"}
