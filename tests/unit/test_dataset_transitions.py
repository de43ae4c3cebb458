"""Column roles, episode boundaries, time order, incomplete rows, rewards and precision."""

import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from td3 import read_log
from td3.errors import DatasetError


def read_columns(columns, **options):
    """Read a CSV of `columns`. By default the observation is the row index."""
    row_count = len(next(iter(columns.values())))
    defaults = {
        "obs": range(row_count),
        "action": np.arange(row_count) % 2,
        "reward": [0] * row_count,
    }
    columns = {name: cells for name, cells in (defaults | columns).items() if cells is not None}
    return read_lines([columns, *zip(*columns.values(), strict=True)], **options)


def read_lines(rows, **options):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.csv")
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return read_log(path, **options)


def get_links(log):
    """Return each transition as `(observation, next_observation)`."""
    transitions = log.transitions
    return list(zip(transitions.observation[:, 0], transitions.next_observation[:, 0], strict=True))


@given(
    st.lists(st.sampled_from(["", "", "", "terminated", "truncated", "label"]), min_size=3),
    st.booleans(),
)
def test_no_transition_spans_two_episodes(endings, has_next_column):
    endings = ["", *endings]
    columns = {name: [ending == name for ending in endings] for name in ("terminated", "truncated")}
    columns["episode"] = np.cumsum([0] + [ending == "label" for ending in endings[:-1]])
    if has_next_column:
        columns["next_obs"] = [row + (0.5 if ending else 1) for row, ending in enumerate(endings)]
    transitions = read_columns(columns).transitions
    rows = transitions.observation[:, 0].astype(int).tolist()
    assert rows == [
        row
        for row, ending in enumerate(endings)
        if has_next_column or ending == "terminated" or not (ending or row == len(endings) - 1)
    ]
    for index, row in enumerate(rows):
        assert transitions.terminated[index] == (endings[row] == "terminated")
        assert transitions.predecessor_distance[index] == (row - 1 in rows and not endings[row - 1])
        assert endings[row] or transitions.next_observation[index] == row + 1


@pytest.mark.parametrize(
    ("columns", "expected_links"),
    [
        ({"episode_starts": [1, 0, 1, 0]}, [(0, 1), (2, 3)]),
        ({"Episode No": [7, 7, 8, 8]}, [(0, 1), (2, 3)]),
        ({"is_terminal": [0, 1, 0, 0]}, [(0, 1), (1, 1), (2, 3)]),
        ({"terminated": [0] * 4, "done": [0, 1, 0, 0]}, [(0, 1), (2, 3)]),
        ({"obs_next": [1, 9, 3, 8]}, [(0, 1), (1, 9), (2, 3), (3, 8)]),
        ({"obs_0_next": [9, 8], "obs_0": [0, 1], "obs": None}, [(0, 9), (1, 8)]),
    ],
)
def test_conventional_names_mark_episode_boundaries(columns, expected_links):
    log = read_columns(columns)
    assert get_links(log) == expected_links
    assert "Unused" not in log.summary


def test_episode_starts_in_npz_separate_episodes(tmp_path):
    steps = np.arange(200)
    arrays = {"obs": steps[:, None], "actions": steps % 3, "rewards": steps}
    np.savez(tmp_path / "log.npz", **arrays, episode_starts=steps % 10 == 0, episode_returns=[0])
    assert get_links(read_log(tmp_path / "log.npz")) == [(i, i + 1) for i in steps if i % 10 < 9]


def test_summary_lists_unused_columns():
    log = read_columns({"act_log_prob": [9, 9], "next_level": [9, 9]})
    assert log.spaces.columns == [["obs"], ["action"]]
    assert "Unused columns: 'act_log_prob', 'next_level'." in log.summary


def test_duplicate_column_name_is_rejected():
    with pytest.raises(DatasetError, match="2 columns are named 'action'"):
        read_lines([["obs", "action", "action", "reward"], [0, 0, 0, 0], [1, 1, 1, 1]])


@given(st.permutations(range(12)))
def test_numbered_columns_are_sorted_numerically(order):
    log = read_columns({f"obs_{number}": [number] * 2 for number in order} | {"obs": None})
    assert log.transitions.observation.tolist() == [list(range(12))]


@pytest.mark.parametrize(
    ("labels", "message"),
    [("aaabbba", "row 4 reappears in row 8"), ("ababcdcdab", "row 4 reappears in row 10")],
)
def test_reused_episode_label_is_rejected(labels, message):
    with pytest.raises(DatasetError, match=message):
        read_columns({"episode": labels})


@pytest.mark.parametrize(
    ("columns", "expected_links"),
    [
        ({"time": [3, 2, 1, 0]}, [(3, 2), (2, 1), (1, 0)]),
        ({"Time (s)": [0, 1, 2.1, 5, 6]}, [(0, 1), (1, 2), (3, 4)]),
        ({"time": [1, 0, 1, 0], "episode": "bbaa"}, [(3, 2), (1, 0)]),
        ({"time": [0, 1, 2, 0, 1, 2]}, [(0, 1), (1, 2), (3, 4), (4, 5)]),
        ({"time": [0, 1, 2, 0.1, 1.1, 2.1]}, [(0, 1), (1, 2), (3, 4), (4, 5)]),
        ({"time": [5, 6, 0, 1], "truncated": [0, 1, 0, 0]}, [(0, 1), (2, 3)]),
        (
            {"time": [0, 1, 1], "obs": [0, 1, 1], "action": [0, 1, 1], "terminated": [0, 1, 1]},
            [(0, 1), (1, 1)],
        ),
        (
            {"time": ["01:30", "02:00", "02:30", "02:00", "02:30", "03:00"]},
            [(0, 1), (1, 2), (3, 4), (4, 5)],
        ),
        (
            {"Date": ["2/3/24", "1/3/24", "1/3/24"], "Time": ["00:00", "23:59", "23:58"]},
            [(2, 1), (1, 0)],
        ),
        ({"time": ["01:00.0", "00:59.5", "00:59.0"]}, [(2, 1), (1, 0)]),
        ({"time": ["1 days 00:00:00", "0 days 23:59:59"]}, [(1, 0)]),
        ({"time": ['"1,0"', '"0,5"'], "date": ["2024-01-01"] * 2}, [(1, 0)]),
        ({"time": [0, 1, "", 3, 4]}, [(0, 1), (3, 4)]),
    ],
    ids=[
        "newest-first",
        "gap",
        "per-episode",
        "restart",
        "restart-with-jitter",
        "restart-after-flag",
        "duplicate-terminal-row",
        "daylight-saving",
        "date-and-time",
        "minutes-and-seconds",
        "duration",
        "decimal-comma",
        "missing-time",
    ],
)
def test_time_column_determines_successors(columns, expected_links):
    assert get_links(read_columns(columns)) == expected_links


def test_time_column_can_be_selected_or_disabled():
    assert get_links(read_columns({"Zeit": [1, 0]}, time_column="zeit")) == [(1, 0)]
    with pytest.raises(DatasetError, match="Rows 2 and 3 have the same time"):
        read_columns({"time": [0, 0, 1]})
    assert get_links(read_columns({"time": [0, 0, 1]}, time_column="")) == [(0, 1), (1, 2)]


def test_ambiguous_date_order_is_rejected():
    with pytest.raises(DatasetError, match=r"rows 2 and 3 .* day/month or month/day"):
        read_columns({"date": ["01/02/2024", "02/01/2024"]})


def test_parquet_timestamps_and_null_lists(tmp_path):
    times = [datetime(2024, 1, 1) - timedelta(seconds=step) for step in range(5)]
    observations = [[0, 0], [1, 1], None, [3, 3], [4, 4]]
    columns = {"timestamp": times, "obs": observations, "action": range(5), "reward": range(5)}
    parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    assert get_links(read_log(tmp_path / "log.parquet")) == [(4, 3), (1, 0)]


@pytest.mark.parametrize("cell", ["", "NaN", "#N/A", "Bad Input", "inf", "1e99"])
@pytest.mark.parametrize(
    ("name", "expected_rows"),
    [("obs", [0, 3, 4]), ("action", [0, 1, 3, 4]), ("reward", [0, 1, 3, 4])],
)
def test_invalid_cell_drops_only_its_transitions(cell, name, expected_rows):
    log = read_columns({name: [0, 1, cell, 3, 4, 5]})
    assert get_links(log) == [(row, row + 1) for row in expected_rows]
    assert log.transitions.predecessor_distance.tolist() == [
        row - 1 in expected_rows for row in expected_rows
    ]
    assert f"Transitions left out: {5 - len(expected_rows)}. Row 4, column '{name}'" in log.summary


def test_missing_label_or_short_row_is_not_linked_across():
    assert get_links(read_columns({"episode": ["a", "a", "", "a", "a"]})) == [(0, 1), (3, 4)]
    rows = [["obs", "action", "reward"], [0, 0, 0], [1, 1, 0], [2, 0], [3, 0, 0], [4, 1, 0]]
    assert get_links(read_lines(rows)) == [(0, 1), (3, 4)]


def test_incomplete_rows_are_limited_to_ten_percent():
    assert read_columns({"reward": [0] * 50 + [""] * 10 + [0] * 40}).size == 89
    with pytest.raises(
        DatasetError, match=r"11 of 100 rows .* 10%. Row 52, column 'reward' has no value"
    ):
        read_columns({"reward": [0] * 50 + [""] * 11 + [0] * 39})


def test_unlabeled_total_row_is_skipped():
    values = np.random.default_rng(0).uniform(0, 1, (48, 3)).round(3)
    log = read_lines([["obs", "action", "reward"], *values, values.sum(axis=0).round(2)])
    assert log.size == 47
    assert log.spaces.action.high == np.float32(values[:, 1].max())
    assert "Skipped row 50" in log.summary


def test_summary_word_in_categorical_column_is_data():
    rows = [["mode", "obs", "action", "reward"], ["eco", 0, 0, 0], ["max", 1, 1, 0]]
    assert get_links(read_lines(rows)) == [(0, 1)]
    assert get_links(read_columns({"episode": ["min", "min", "max", "max"]})) == [(0, 1), (2, 3)]


def test_invalid_first_row_is_not_treated_as_repeated_header():
    cells = ["Bad", 1, 2, "Bad", 4, 5]
    log = read_columns(dict.fromkeys(["obs", "action", "reward"], cells))
    assert get_links(log) == [(1, 2), (4, 5)]


@pytest.mark.parametrize("logged_rewards", [None, ["ignored"] * 3])
def test_reward_function_receives_batches_in_original_units(logged_rewards):
    def compute_reward(observation, action, next_observation):
        next_observation -= observation  # in place, which must not alter the dataset
        return next_observation[:, 0] - action[:, 0]

    columns = {"obs": [100, 110, 130], "action": [1, 3, 0], "reward": logged_rewards}
    log = read_columns(columns, reward_function=compute_reward)
    assert log.transitions.reward.tolist() == [9, 17]
    assert get_links(log) == [(100, 110), (110, 130)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_function": lambda *_: 1.0}, r"shape \(\) for 2 transitions"),
        ({"reward_function": lambda observation, *_: observation * np.nan}, "returned nan"),
        ({"reward_function": lambda observation: 0}, "raised TypeError"),
        ({"reward_function": "reward.py:f"}, "must be callable"),
        ({"reward_function": max, "reward_column": "reward"}, "not both"),
        ({"action_low": 0}, "Pass both"),
        ({"action_low": 0, "action_high": 0.5}, "action ranges from 0 to 1"),
    ],
)
def test_invalid_option_error_names_cause(options, message):
    with pytest.raises(DatasetError, match=message):
        read_columns({"obs": range(3)}, **options)


@pytest.mark.parametrize(
    ("observations", "expected_dtype"),
    [
        (1.7e9 + np.arange(20), np.float64),
        (1.7e9 + 1e6 * np.arange(20) + 1, np.float32),
        (np.full(20, 0.1), np.float32),
        (np.linspace(0, 1, 20), np.float32),
    ],
)
def test_observations_are_float64_only_if_rounding_is_significant(observations, expected_dtype):
    log = read_columns({"obs": observations})
    assert log.spaces.observation.space.dtype == expected_dtype
    assert (
        log.transitions.observation.dtype
        == log.transitions.next_observation.dtype
        == expected_dtype
    )
    assert np.array_equal(log.transitions.next_observation[:, 0], expected_dtype(observations[1:]))
