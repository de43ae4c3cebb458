"""Sorts rows into episodes and determines which row is the successor of which."""

from typing import NamedTuple

import numpy as np

from td3.datasets.rows import MISSING_LABEL, Rows
from td3.errors import DatasetError
from td3.types import Array

MAX_STEP_RATIO = 1.5  # a time step above this multiple of the median step is a gap
MAX_RESTART_FRACTION = 0.25  # of all time steps; with more decreases, the rows are unsorted
END_ROLES = ("terminated", "truncated", "episode_end", "done")


class RowOrder(NamedTuple):
    """The rows in step order."""

    indices: Array  # into `Rows`
    has_successor: Array  # whether `indices[i + 1]` is the step after `indices[i]`
    summary_lines: list[str]


def order_rows(rows: Rows, is_included: Array) -> RowOrder:
    """Sort the rows where `is_included` is true by episode, and by time if the table has it.

    Raises:
        DatasetError: The order is ambiguous.
    """
    indices = np.flatnonzero(is_included).astype(np.int32)
    episode_ids = (
        np.zeros(len(is_included), np.int32) if rows.episode_ids is None else rows.episode_ids
    )
    indices = indices[np.argsort(episode_ids[indices], kind="stable")]
    is_last, is_first = rows.get_flags(*END_ROLES), rows.get_flags("episode_start")

    def find_links(indices: Array, episode_ids: Array) -> Array:
        is_same_episode = np.diff(episode_ids[indices]) == 0
        links: Array = is_same_episode & ~is_last[indices[:-1]] & ~is_first[indices[1:]]
        return links

    links = find_links(indices, episode_ids)
    if rows.times is None:
        check_reused_labels(rows, indices, links, episode_ids[is_included])
        if not is_included.all():  # a row without a label may belong to any open episode
            links &= np.diff(np.cumsum(~is_included)[indices]) == 0
        return RowOrder(indices, np.append(links, False), [])

    indices, episode_ids, summary_lines = sort_by_time(
        rows, rows.times, indices, episode_ids, links
    )
    links, time_steps = find_links(indices, episode_ids), np.diff(rows.times[indices])
    if links.any():
        median_step = np.quantile(time_steps[links], 0.5, method="lower")
        is_gap = links & (time_steps > MAX_STEP_RATIO * median_step)
        links &= ~is_gap
        summary_lines.append(
            f"Median time step: {median_step:.6g}. Gaps that truncate an episode: {is_gap.sum():,}."
        )
    return RowOrder(indices, np.append(links, False), summary_lines)


def find_locatable_rows(rows: Rows) -> Array:
    """Return a mask of the rows whose episode label and time, if the table has them, are valid."""
    mask = np.ones(len(rows.row_numbers), bool)
    if rows.episode_ids is not None:
        mask &= rows.episode_ids != MISSING_LABEL
    if rows.times is not None:
        mask &= np.isfinite(rows.times)
    return mask


def sort_by_time(
    rows: Rows, times: Array, indices: Array, episode_ids: Array, links: Array
) -> tuple[Array, Array, list[str]]:
    """Sort each episode by time, and drop duplicate rows.

    Args:
        rows: The parsed table.
        times: The time of each row.
        indices: The rows grouped by episode, in file order within each.
        episode_ids: The episode of each row.
        links: Whether labels and flags allow `indices[i + 1]` to follow `indices[i]`.

    Returns:
        The sorted indices, the episode of each row, and lines for the summary.
    """
    is_same_episode = np.diff(episode_ids[indices]) == 0
    time_steps = np.diff(times[indices])
    if (time_steps[is_same_episode] > 0).all():
        return indices, episode_ids, []

    sorted_indices = indices[np.lexsort((times[indices], rank_episodes(rows, indices)))]
    earlier, later = sorted_indices[:-1], sorted_indices[1:]
    ties = np.flatnonzero(
        (episode_ids[earlier] == episode_ids[later]) & (times[earlier] == times[later])
    )
    conflicts = ties[~compare_rows(rows, earlier[ties], later[ties])]

    is_restart = is_same_episode & ((time_steps < 0) | ((time_steps == 0) & ~links))
    are_ties_duplicates = len(ties) > 0 and len(conflicts) == 0
    restarts_between_episodes = not (links & (time_steps <= 0)).any()
    # Mostly ascending times that revisit a range, as when daylight saving time ends.
    restarts_overlap = is_restart.mean() <= MAX_RESTART_FRACTION and (
        len(conflicts) > 0 or has_common_start(times[indices], is_restart)
    )
    if (
        is_restart.any()
        and not are_ties_duplicates
        and (restarts_between_episodes or restarts_overlap)
    ):
        run_ids = np.zeros_like(episode_ids)
        run_ids[indices[1:]] = np.cumsum(is_restart | ~is_same_episode)
        ties = np.flatnonzero(is_same_episode & ~is_restart & (time_steps == 0))
        sorted_indices, episode_ids = indices, run_ids
        conflicts = ties[~compare_rows(rows, indices[ties], indices[ties + 1])]
        summary = f"Restarts of the time column, each starting an episode: {is_restart.sum():,}."
    else:
        summary = "Rows were sorted by time."
    if len(conflicts):
        first_row, second_row = rows.row_numbers[sorted_indices[conflicts[0] : conflicts[0] + 2]]
        raise DatasetError(
            f"Rows {first_row} and {second_row} have the same time but different values. Remove "
            "one, separate them with --episode-column, select a finer time with --time-column, or "
            'keep the file order with --time-column "".'
        )
    summary += f" Duplicate rows dropped: {len(ties):,}." if len(ties) else ""
    return np.delete(sorted_indices, ties + 1), episode_ids, [summary]


def has_common_start(times: Array, is_restart: Array) -> bool:
    """Return whether the runs between restarts have several rows and nearly equal start times."""
    starts = np.append(0, np.flatnonzero(is_restart) + 1)
    if np.diff(starts, append=len(times)).min() < 2:
        return False
    return bool(np.ptp(times[starts]) < np.median(np.diff(times)) / 2)


def rank_episodes(rows: Rows, indices: Array) -> Array:
    """Return a sort key for the episode of each row that does not depend on the file order."""
    if rows.episode_ids is None or rows.times is None:
        return np.zeros(len(indices), np.int32)
    start_times = np.full(len(rows.episode_labels), np.inf)
    np.minimum.at(start_times, rows.episode_ids[indices], rows.times[indices])
    labels = np.array(rows.episode_labels, str)
    order = np.lexsort((labels, np.strings.str_len(labels), start_times))
    ranks: Array = np.argsort(order).astype(np.int32)[rows.episode_ids[indices]]
    return ranks


def compare_rows(rows: Rows, first_indices: Array, second_indices: Array) -> Array:
    """Return whether each pair of rows has the same values, where NaN equals NaN."""
    is_equal = np.ones(len(first_indices), bool)
    for values in rows.values.values():
        first, second = values[first_indices], values[second_indices]
        is_equal &= ((first == second) | (np.isnan(first) & np.isnan(second))).all(axis=1)
    return is_equal


def check_reused_labels(rows: Rows, indices: Array, links: Array, file_order_ids: Array) -> None:
    """Reject an episode label that reappears after other episodes, unless they are interleaved."""
    if rows.episode_ids is None:
        return
    positions = np.cumsum(rows.episode_ids != MISSING_LABEL, dtype=np.int32)[indices]
    jumps = np.flatnonzero(links & (np.diff(positions) > 1))
    row_count = len(indices)
    if np.count_nonzero(np.diff(file_order_ids)) > row_count / 2:
        # Interleaved episodes jump at every step, but never over another complete episode.
        bounds = np.flatnonzero(np.diff(rows.episode_ids[indices], prepend=-1, append=-1))
        starts, ends = positions[bounds[:-1]], positions[bounds[1:] - 1]
        ends = np.append(np.where(ends > starts, ends, row_count + 1), row_count + 1)
        earliest_ends = np.minimum.accumulate(ends[::-1])[::-1]
        later_episodes = np.searchsorted(starts, positions[jumps], side="right")
        jumps = jumps[earliest_ends[later_episodes] < positions[jumps + 1]]
    if len(jumps):
        first_row, second_row = rows.row_numbers[indices[jumps[0] : jumps[0] + 2]]
        raise DatasetError(
            f"The episode label of row {first_row} reappears in row {second_row}, after other "
            "episodes. Give each episode a unique label, or sort the rows by episode."
        )
