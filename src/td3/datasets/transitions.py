"""Converts parsed rows to transitions, and summarizes what was excluded."""

from typing import NamedTuple

import numpy as np

from td3.datasets.columns import FLAG_ROLES
from td3.datasets.dataset import CHUNK_ROW_COUNT, compute_predecessor_distances
from td3.datasets.ordering import RowOrder, find_locatable_rows, order_rows
from td3.datasets.rows import Rows
from td3.errors import DatasetError
from td3.types import Array, TransitionBatch

# A table is rejected when its incomplete rows exceed both limits.
MAX_INCOMPLETE_FRACTION = 0.1
MAX_INCOMPLETE_COUNT = 3


class TableTransitions(NamedTuple):
    """The transitions of a table."""

    transitions: TransitionBatch
    action_range: tuple[Array, Array]  # the minimum and maximum of each action feature
    episode_count: int
    summary_lines: list[str]


def build_transitions(rows: Rows) -> TableTransitions:
    """Convert `rows` to transitions. The arrays of `rows` are consumed, to limit peak memory.

    Without a reward column, the rewards are zero.

    Raises:
        DatasetError: Too many rows are incomplete, the order is ambiguous, or nothing remains.
    """
    is_locatable, summary_lines = find_locatable_rows(rows), []
    unlocatable_count = int((~is_locatable).sum())
    check_incomplete_count(rows, unlocatable_count)
    if has_total_row(rows):
        is_locatable[-1] = False
        summary_lines.append(f"Skipped row {rows.row_numbers[-1]}, which holds column totals.")
    order = order_rows(rows, is_locatable)
    indices, has_successor = order.indices, order.has_successor
    summary_lines += order.summary_lines

    has_observation = rows.find_complete("observation")[indices]
    is_complete = rows.find_complete(*rows.values)[indices]
    is_terminal = rows.get_flags("terminated")[indices]
    if "next_observation" in rows.values:
        is_candidate, is_kept = np.ones_like(is_complete), is_complete
        has_successor = has_successor & match_next_observations(rows, order)
    else:
        # A terminal transition needs no next observation. Any other last row only supplies one.
        is_candidate = has_successor | is_terminal
        is_kept = is_complete & (is_terminal | (has_successor & np.roll(has_observation, -1)))
        if not is_candidate.all():
            summary_lines.append("The last row of a truncated episode is only a next observation.")
        if "reward" not in rows.values and is_terminal.any():
            summary_lines.append("At a termination, next_observation repeats the observation.")

    is_incomplete = ~has_observation | (is_candidate & ~is_complete)
    incomplete_count = unlocatable_count + int(is_incomplete.sum())
    check_incomplete_count(rows, incomplete_count)
    if incomplete_count:
        dropped_count = unlocatable_count + np.count_nonzero(is_candidate & ~is_kept)
        summary_lines.append(
            f"Incomplete rows: {incomplete_count:,}. Transitions left out: {dropped_count:,}. "
            f"{rows.invalid_cell_description}"
        )
    if not is_kept.any():
        raise DatasetError(
            "The table has no transitions: no complete row is followed by another row of its "
            f"episode. {rows.invalid_cell_description}".strip()
        )

    is_used = np.zeros(len(is_locatable), bool)
    is_used[indices[is_kept | np.roll(is_kept & has_successor, 1)]] = True
    action_range = compute_range(rows.values["action"], is_used)
    transitions = gather_transitions(rows, order, is_kept, has_successor)
    return TableTransitions(transitions, action_range, int((~has_successor).sum()), summary_lines)


def check_incomplete_count(rows: Rows, incomplete_count: int) -> None:
    """Raise `DatasetError` if `incomplete_count` exceeds the limits."""
    row_count = len(rows.row_numbers)
    limit = max(MAX_INCOMPLETE_COUNT, MAX_INCOMPLETE_FRACTION * row_count)
    if incomplete_count > limit or incomplete_count == row_count:
        raise DatasetError(
            f"{incomplete_count:,} of {row_count:,} rows are incomplete, and the limit is "
            f"{MAX_INCOMPLETE_FRACTION:.0%}. {rows.invalid_cell_description} Correct the cells, "
            'or select other columns. An empty name, as in --time-column "", disables a column.'
        )


def has_total_row(rows: Rows) -> bool:
    """Return whether the last row is the sum of the others in an action and another column."""

    def count_totals(values: Array) -> int:
        totals = np.einsum("ij->j", values[:-1], dtype=np.float64)
        if np.isnan(totals).any():
            totals = np.nansum(values[:-1], axis=0, dtype=np.float64)
        matches = np.flatnonzero(np.isclose(values[-1], totals, rtol=2e-3, atol=0))
        # A sum of few terms can equal a data row by coincidence.
        return int((np.count_nonzero(values[:-1, matches], axis=0) >= 4).sum())

    if not (action_total_count := count_totals(rows.values["action"])):
        return False
    other_roles = rows.values.keys() - {"action", *FLAG_ROLES}
    return action_total_count + sum(count_totals(rows.values[role]) for role in other_roles) > 1


def match_next_observations(rows: Rows, order: RowOrder) -> Array:
    """Return whether each row's next observation equals the observation of the following row."""
    widths = [rows.values[role].shape[1] for role in ("observation", "next_observation")]
    if widths[0] != widths[1]:
        raise DatasetError(
            f"Observations have {widths[0]} features, but next observations {widths[1]}."
        )
    is_equal, successors = np.zeros_like(order.has_successor), np.roll(order.indices, -1)
    for start in range(0, len(is_equal), CHUNK_ROW_COUNT):
        chunk = slice(start, start + CHUNK_ROW_COUNT)
        next_observations = rows.values["next_observation"][order.indices[chunk]]
        is_equal[chunk] = (next_observations == rows.values["observation"][successors[chunk]]).all(
            1
        )
    return is_equal


def compute_range(values: Array, mask: Array) -> tuple[Array, Array]:
    """Return the minimum and maximum of each feature over the rows of `mask`, ignoring NaN."""
    features = (feature[mask] for feature in values.T)
    minimum, maximum = np.array([(np.nanmin(f), np.nanmax(f)) for f in features]).T
    return minimum, maximum


def gather_transitions(
    rows: Rows, order: RowOrder, is_kept: Array, has_successor: Array
) -> TransitionBatch:
    """Copy the rows where `is_kept` is true into transition arrays."""
    indices, values = order.indices[is_kept], rows.values
    terminated = rows.get_flags("terminated")[indices]
    for role in FLAG_ROLES:
        values.pop(role, None)
    action = compact_rows(values.pop("action"), indices)
    if "next_observation" in values:
        next_observation = compact_rows(values.pop("next_observation"), indices)
    else:
        next_indices = np.where(has_successor, np.roll(order.indices, -1), order.indices)[is_kept]
        next_observation = values["observation"][next_indices]
    observation = compact_rows(values.pop("observation"), indices)
    reward = (
        values["reward"][indices, 0] if "reward" in values else np.zeros(len(indices), "float32")
    )
    distances = compute_predecessor_distances((has_successor & np.roll(is_kept, -1))[is_kept])
    return TransitionBatch(observation, action, reward, next_observation, terminated, distances)


def compact_rows(values: Array, indices: Array) -> Array:
    """Return `values[indices]`, reusing the memory of `values` if `indices` is ascending."""
    if (indices[1:] < indices[:-1]).any():
        return np.asarray(values[indices])
    for start in range(0, len(indices), CHUNK_ROW_COUNT):
        chunk = values.take(indices[start : start + CHUNK_ROW_COUNT], axis=0)
        values[start : start + len(chunk)] = chunk
    return values[: len(indices)]
