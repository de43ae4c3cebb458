"""Reads a table file into a `OfflineDataset`."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from td3.datasets.columns import FLAG_ROLES, ColumnSelection, format_names
from td3.datasets.dataset import CHUNK_ROW_COUNT, OfflineDataset, infer_action_space
from td3.datasets.formats import open_table
from td3.datasets.precision import narrow_observations
from td3.datasets.rewards import RewardFunction, compute_rewards
from td3.datasets.rows import RowParser, Rows
from td3.datasets.table import Table
from td3.datasets.transitions import TableTransitions, build_transitions
from td3.envs.spaces import Spaces
from td3.types import TransitionBatch


def read_tabular(
    path: Path,
    selection: ColumnSelection,
    reward_function: RewardFunction | None,
    action_low: Any,
    action_high: Any,
) -> OfflineDataset:
    """Read the table at `path`. The arguments are those of `read_log`."""
    table, rows, result = read_transitions(path, selection, np.float32)
    if rows.rounding.needs_float64(result.transitions.observation):
        del result  # releases the float32 arrays
        table, rows, result = read_transitions(path, selection, np.float64)
    transitions = narrow_observations(result.transitions)
    if reward_function is not None:
        fill_rewards(transitions, reward_function)
    observation_names, action_names = (rows.feature_names[r] for r in ("observation", "action"))
    action_space, bounds_source = infer_action_space(
        result.action_range, action_names, action_low, action_high
    )
    observation_dtype = transitions.observation.dtype.type
    observation_space = Box(-np.inf, np.inf, (len(observation_names),), observation_dtype)
    summary_lines = [
        f"Read {path.name}: {len(transitions.reward):,} transitions from {len(rows.row_numbers):,} "
        f"rows. Episodes: {result.episode_count:,}, of which "
        f"{transitions.terminated.sum():,} terminated.",
        *result.summary_lines,
        *describe_table(table),
        f"Observations: {', '.join(observation_names)}. Actions: {', '.join(action_names)}.",
    ]
    spaces = Spaces(observation_space, action_space, [observation_names, action_names])
    return OfflineDataset(transitions, spaces, "\n".join(summary_lines), bounds_source)


def read_transitions(
    path: Path, selection: ColumnSelection, observation_dtype: type[np.floating[Any]]
) -> tuple[Table, Rows, TableTransitions]:
    """Stream the table at `path` once, and return the result of each stage."""
    with open_table(path, selection) as table:
        rows = RowParser(table, observation_dtype).parse_rows()
    return table, rows, build_transitions(rows)


def fill_rewards(transitions: TransitionBatch, reward_function: RewardFunction) -> None:
    """Overwrite the rewards of `transitions`, in batches."""
    arrays = transitions.observation, transitions.action, transitions.next_observation
    for start in range(0, len(transitions.reward), CHUNK_ROW_COUNT):
        chunk = slice(start, start + CHUNK_ROW_COUNT)
        arguments = (array[chunk].copy() for array in arrays)
        transitions.reward[chunk] = compute_rewards(reward_function, *arguments)


def describe_table(table: Table) -> list[str]:
    """Return summary lines for the skipped rows, and the time and unused columns of `table`."""
    columns, lines = table.columns, []
    if skipped := [f"{count:,} {kind}" for kind, count in (+table.skipped_row_counts).items()]:
        lines.append(f"Skipped rows, which end no episode: {', '.join(skipped)}.")
    if columns.time:
        lines.append(f"Time: {format_names([table.header[index] for index in columns.time])}.")
    elif not (columns.episode or columns.numeric_roles.keys() & {*FLAG_ROLES, "next_observation"}):
        lines.append("No column marks episodes or time, so the rows are read as one episode.")
    used = set(columns.used)
    if unused := [name for index, name in enumerate(table.header) if name and index not in used]:
        lines.append(f"Unused columns: {format_names(unused, max_count=len(unused))}.")
    return lines
