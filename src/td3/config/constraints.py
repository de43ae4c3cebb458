"""The syntax of the `constraints` setting."""

import math
import re
from typing import NamedTuple

from td3.errors import SettingError

CONSTRAINT_PATTERN = re.compile(r"\s*([^<>≤≥]*[^<>≤≥=\s])\s*(<=|>=|≤|≥)\s*(\S+)\s*")


class Constraint(NamedTuple):
    name: str  # of an observation, or a key of `info`
    sign: int  # 1 for an upper limit, and -1 for a lower one
    limit: float


def parse_constraint(text: str) -> Constraint:
    match = CONSTRAINT_PATTERN.fullmatch(text)
    try:
        limit = float(match[3].replace("−", "-")) if match else math.nan
    except ValueError:
        limit = math.nan
    if not match or not math.isfinite(limit):
        raise SettingError(
            "Each of constraints must have the form NAME <= NUMBER or NAME >= NUMBER, such as "
            f'"temperature <= 328"; got {text!r}.'
        )
    return Constraint(match[1], 1 if match[2] in ("<=", "≤") else -1, limit)
