"""Assigns the columns of a table to roles, by explicit selection or by conventional name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from td3.errors import DatasetError

ColumnKey = str | int  # a name, or a zero-based index

# The conventional names of each role, after `normalize_name`. They include those of D4RL and
# Stable-Baselines.
ROLE_PATTERNS = {
    "observation": r"(obs|observations?|states?)(?!.*next)([\W\d_].*)?",
    "action": r"(act|actions?)(?!.*(next|prob|logp))([\W\d_].*)?",
    "reward": r"rewards?",
    "episode": r"episodes?([\W_]*(id|idx|index|number|num|no|nr|#)\.?)?",
    "terminated": r"(is_?)?(terminated|terminations?|terminals?)",
    "truncated": r"(is_?|timelimit.)?(truncated|truncations?|timeouts?)",
    "episode_start": r"(is_?)?episode_?starts?|is_?first",
    "episode_end": r"(is_?)?episode_?ends?|is_?last",
    "done": r"(is_?)?dones?",
}
FLAG_ROLES = ("terminated", "truncated", "episode_start", "episode_end", "done")
VECTOR_ROLES = ("observation", "action")

TIME_UNIT_PATTERN = r"(_?[(\[].*[)\]]|_(utc|local|s|sec|seconds|ms|us|ns|min|h))?"
# In order of precedence. The second entry is a date column beside a time-of-day column.
TIME_PATTERNS = [[r"time_?stamps?|date[\W_]?time"], ["date", "time"], ["_?times?"], ["date"]]


class ColumnIndices(NamedTuple):
    """The header indices of the columns in each role. An absent role has an empty list."""

    observation: list[int]
    action: list[int]
    reward: list[int]
    episode: list[int]
    terminated: list[int]
    truncated: list[int]
    episode_start: list[int]
    episode_end: list[int]
    done: list[int]
    time: list[int]
    next_observation: list[int]

    @property
    def used(self) -> list[int]:
        """The indices that have any role, in ascending order."""
        return sorted({index for indices in self for index in indices})

    @property
    def numeric_roles(self) -> dict[str, list[int]]:
        """The roles that are present and hold numbers or flags."""
        return {
            role: indices
            for role, indices in self._asdict().items()
            if indices and role not in ("episode", "time")
        }


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that the user selected, by role. An empty list disables a role."""

    explicit_keys: dict[str, list[str]]

    @classmethod
    def from_arguments(cls, **keys: ColumnKey | Sequence[ColumnKey] | None) -> "ColumnSelection":
        """Create a selection from one key or several per role. `None` selects by convention."""
        return cls(
            {
                role: [str(key) for key in ([value] if isinstance(value, ColumnKey) else value)]
                for role, value in keys.items()
                if value is not None
            }
            | {role: [] for role, value in keys.items() if isinstance(value, str) and not value}
        )

    def count_header_matches(self, row: Sequence[str]) -> int:
        """Return the number of roles for which `row` contains a name other than an index."""
        names = [normalize_name(name) for name in row if not name.strip().isdecimal()]
        return sum(
            any(normalize_name(key) in names for key in self.explicit_keys[role])
            if role in self.explicit_keys
            else any(re.fullmatch(pattern, name) for name in names)
            for role, pattern in ROLE_PATTERNS.items()
        )

    def resolve_columns(self, header: Sequence[str]) -> ColumnIndices:
        """Assign the columns of `header` to roles.

        Raises:
            DatasetError: A required role has no column, or an assignment is ambiguous.
        """
        indices = {
            role: [find_column_index(key, header) for key in keys]
            for role, keys in self.explicit_keys.items()
        }
        selected = {index for role_indices in indices.values() for index in role_indices}
        available = {i: normalize_name(name) for i, name in enumerate(header) if i not in selected}
        for role, pattern in ROLE_PATTERNS.items():
            if role not in indices:
                indices[role] = match_role(role, pattern, available, header)
        for role in (*VECTOR_ROLES, "reward"):
            if not indices[role] and (role != "reward" or role not in self.explicit_keys):
                alternative = ", or compute it with --reward-function" * (role == "reward")
                raise DatasetError(
                    f"No {role} column among {format_names(header)}. Select it with "
                    f"{get_cli_flag(role)}{alternative}."
                )
        if indices["done"] and not indices["terminated"]:
            raise DatasetError(
                f"Column {header[indices['done'][0]]!r} can mean termination or truncation, which "
                "bootstrap differently. Select it with --terminated-column or --truncated-column."
            )
        if "time" not in indices:
            indices["time"] = match_time_columns(available)
        next_observation = match_next_columns(indices["observation"], header)
        return ColumnIndices(**indices, next_observation=next_observation)


def normalize_name(name: str) -> str:
    """Return `name` in NFKC form and lower case, with underscores for whitespace."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def get_cli_flag(role: str) -> str:
    """Return the flag that selects the columns of `role`."""
    plural_flags = {"observation": "--obs-columns", "action": "--action-columns"}
    return plural_flags.get(role, f"--{role}-column")


def match_role(
    role: str, pattern: str, available: dict[int, str], header: Sequence[str]
) -> list[int]:
    """Return the indices of the `available` names that match `pattern`, in reading order."""
    matches = {index: name for index, name in available.items() if re.fullmatch(pattern, name)}
    for name, occurrence_count in Counter(matches.values()).items():
        if occurrence_count > 1:
            raise DatasetError(
                f"{occurrence_count} columns are named {name!r}, so the {role} is ambiguous. "
                "Rename or remove the duplicates."
            )
    if len(matches) > 1 and role in ("reward", "episode", "terminated", "truncated"):
        raise DatasetError(
            f"Columns {format_names([header[index] for index in matches])} could each be the "
            f"{role}. Select one with {get_cli_flag(role)}."
        )
    # Names that differ only in their numbers sort numerically, so that obs_2 precedes obs_10.
    if len({re.sub(r"\d+", "#", name) for name in matches.values()}) > 1:
        return list(matches)
    return sorted(matches, key=lambda index: [*map(int, re.findall(r"\d+", matches[index]))])


def match_time_columns(available: dict[int, str]) -> list[int]:
    """Return the index of a timestamp column, or the indices of a date and a time column."""
    for patterns in TIME_PATTERNS:
        matches = [
            [i for i, name in available.items() if re.fullmatch(f"({p}){TIME_UNIT_PATTERN}", name)]
            for p in patterns
        ]
        if all(matches):
            return [indices[0] for indices in matches]
    return []


def match_next_columns(observation_indices: list[int], header: Sequence[str]) -> list[int]:
    """Return the `next_NAME` or `NAME_next` column of every observation column, or none."""
    stems = [
        re.sub(r"(?i)[\W_]*next[\W_]*$|next[\W_]*", "", name.strip(), count=1)
        if "next" in name.casefold() and index not in observation_indices
        else ""
        for index, name in enumerate(header)
    ]
    names = [header[index] for index in observation_indices]
    if not set(map(normalize_name, names)) <= set(map(normalize_name, filter(None, stems))):
        return []
    return [find_column_index(name, stems) for name in names]


def find_column_index(key: str, header: Sequence[str]) -> int:
    """Find a column by exact name (`T` and `t` can coexist), normalized name, or index."""
    indices = [i for i, name in enumerate(header) if name.strip() == key.strip()] or [
        i for i, name in enumerate(header) if normalize_name(name) == normalize_name(key)
    ]
    if not indices and key.isdecimal() and int(key) < len(header):
        return int(key)
    if len(indices) != 1:
        subject = "Several columns are" if indices else "No column is"
        raise DatasetError(f"{subject} named {key!r} among {format_names(header)}.")
    return indices[0]


def format_names(names: Sequence[str], max_count: int = 30) -> str:
    """Return at most `max_count` of `names`, quoted and separated by commas."""
    suffix = ", ..." if len(names) > max_count else ""
    return ", ".join(repr(name[:60]) for name in names[:max_count]) + suffix
