"""Validation of settings and arguments against their declared types and bounds."""

import math
import numbers
import operator
from dataclasses import Field
from typing import Any, Literal, get_args, get_origin

from td3.errors import SettingError

STRINGS: Any = tuple[str, ...]
OPTIONAL_NUMBERS: Any = tuple[float, ...] | None
BOUND_OPERATORS = {"above": operator.gt, "at_least": operator.ge, "at_most": operator.le}
TYPE_DESCRIPTIONS: dict[Any, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    tuple[int, ...]: "a list of integers",
    STRINGS: "a list of strings",
    OPTIONAL_NUMBERS: "a number, or one for each action",
}


def convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar or array to a Python number or list."""
    return value.tolist() if hasattr(value, "tolist") else value


def flatten_lists(value: Any) -> list[Any]:
    is_list = isinstance(value, list | tuple)
    return [leaf for item in value for leaf in flatten_lists(item)] if is_list else [value]


def validate_integer(name: str, value: Any, at_least: int = 0) -> int:
    """Validate an argument that is not a setting."""
    is_number: bool = isinstance(value, numbers.Real)
    if not (is_number and value >= at_least and value % 1 == 0):
        raise SettingError(f"{name} must be an integer, at least {at_least}; got {value!r}.")
    return int(value)


def get_choices(config_field: Field[Any]) -> tuple[str, ...]:
    return get_args(config_field.type) if get_origin(config_field.type) is Literal else ()


def describe_valid_values(config_field: Field[Any]) -> str:
    if choices := get_choices(config_field):
        return "one of " + ", ".join(choices)
    bounds = " and ".join(
        f"{name.replace('_', ' ')} {limit}"
        for name, limit in config_field.metadata["bounds"].items()
    )
    description = TYPE_DESCRIPTIONS[config_field.type]
    return f"{description}, {bounds}" if bounds else description


def validate_setting(config_field: Field[Any], value: Any) -> Any:
    """Return `value` converted to the setting's type, or raise SettingError."""
    value, setting_type = convert_to_builtin(value), config_field.type

    def is_valid_number(number: Any, number_type: Any) -> bool:
        bounds = config_field.metadata["bounds"].items()
        return (
            isinstance(number, numbers.Real)
            and not isinstance(number, bool)
            and math.isfinite(number)
            and (number_type is float or number % 1 == 0)
            and all(BOUND_OPERATORS[name](number, limit) for name, limit in bounds)
        )

    if choices := get_choices(config_field):
        if isinstance(value, str) and value.lower() in choices:
            return value.lower()
    elif setting_type is bool:
        if isinstance(value, bool):
            return value
    elif setting_type is int or setting_type is float:
        if is_valid_number(value, setting_type):
            return setting_type(value)
    elif setting_type == STRINGS:
        strings = [value] if isinstance(value, str) else value
        if isinstance(strings, list | tuple) and all(isinstance(text, str) for text in strings):
            return tuple(strings)
    elif setting_type == OPTIONAL_NUMBERS:
        if value is None:
            return None
        if (items := flatten_lists(value)) and all(is_valid_number(n, float) for n in items):
            return tuple(map(float, items))
    elif isinstance(value, list | tuple) and value and all(is_valid_number(n, int) for n in value):
        return tuple(map(int, value))
    raise SettingError(
        f"{config_field.name} must be {describe_valid_values(config_field)}; got {value!r}."
    )
