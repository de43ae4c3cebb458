"""Parses a time column: numbers in any unit, or dates and times of day as seconds."""

import re
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from td3.datasets.numbers import cast_or_none, parse_numbers
from td3.datasets.table import is_text
from td3.errors import DatasetError
from td3.types import Array

DATE_HINT_PATTERN = r"\d[-/:T]\d|\d\.\d+\.\d|[A-Za-z]{3}.*\d"
CLOCK_PATTERN = (
    r"^(?:(?P<date>.*?)[T\s,_:]+)??(?P<hour>\d+):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d(?:[.,]\d+)?))?\s*(?P<meridiem>[AaPp]\.?[Mm]\.?)?(?P<suffix>[^:]*(?::\d\d)?)$"
)
EPOCH = datetime(1970, 1, 1)


def parse_times(columns: list[Any], decimal_separator: str) -> Array:
    """Parse one time column, or a date column and a time-of-day column.

    Returns:
        A `[row, 2]` array, with NaN for invalid cells. Column 0 reads `01/02/2024` day
        first, and column 1 month first. They are equal for every other notation.
    """
    cells = columns[-1]
    if not holds_dates_or_times(cells):  # a number is not combined with a date
        return np.column_stack([parse_numbers(cells, decimal_separator)] * 2)
    if len(columns) > 1 or pa.types.is_date(cells.type) or pa.types.is_time(cells.type):
        cells = pc.binary_join_element_wise(*(part.cast(pa.string()) for part in columns), " ")
    if is_text(cells):
        cells = pc.utf8_trim_whitespace(cells)
        timestamps = cast_or_none(cells, pa.timestamp("us"))
        timestamps = timestamps or cast_or_none(cells, pa.timestamp("us", "UTC"))
        if timestamps is None:
            return parse_date_strings(cells)
        cells = timestamps
    ticks_per_second = np.timedelta64(1, "s") / np.timedelta64(1, cells.type.unit)
    return np.column_stack([parse_numbers(cells.cast(pa.int64()), ".") / ticks_per_second] * 2)


def holds_dates_or_times(cells: Any) -> bool:
    """Return whether `cells` are dates, times of day or durations, as opposed to numbers."""
    if not is_text(cells):
        return bool(pa.types.is_temporal(cells.type))
    is_date = pc.match_substring_regex(cells.drop_null()[:100], DATE_HINT_PATTERN)
    return bool((pc.mean(is_date).as_py() or 0) > 0.5)


def parse_date_strings(cells: Any) -> Array:
    """Parse the times of day with Arrow, and each distinct date and time zone with dateutil."""
    cells = pc.replace_substring_regex(cells, r"^\d+:\d\d[.,]\d+$", r"0:\0")  # mm:ss.f
    parts = pc.extract_regex(cells, CLOCK_PATTERN)
    date, hour, minute, second, meridiem, suffix = parts.flatten()
    hours, minutes, seconds = (
        np.nan_to_num(parse_numbers(pc.replace_substring(part, ",", "."), "."))
        for part in (hour, minute, second)
    )
    is_am, is_pm = (
        pc.starts_with(meridiem, letter, ignore_case=True).fill_null(False) for letter in "ap"
    )
    hours = np.where(np.asarray(is_am) | np.asarray(is_pm), hours % 12, hours)
    clock_seconds = 3600 * (hours + 12 * np.asarray(is_pm)) + 60 * minutes + seconds

    midnights = pc.binary_join_element_wise(date, " 00:00 ", suffix, "")
    dates = pc.coalesce(midnights, cells.cast(pa.string())).fill_null("")
    distinct = pc.unique(dates)
    date_seconds = np.array(
        [[parse_date(text, True), parse_date(text, False)] for text in distinct.to_pylist()]
    )
    times: Array = date_seconds[np.asarray(pc.index_in(dates, distinct))] + clock_seconds[:, None]
    return times


def parse_date(text: str, day_first: bool) -> float:
    """Return `text` as Unix time, or NaN if it is invalid in the order that `day_first` selects."""
    ambiguous = re.search(r"(?<![\d./-])(\d\d?)([./-]) ?\d\d?\2 ?\d\d", text)
    if duration := re.match(r"(\d+) days? ", text):
        return 86400.0 * int(duration[1])
    if not re.search(r"\d.*\d", text):
        return np.nan
    try:
        parsed = parser.parse(
            re.sub(r"(GMT|UTC)(?=[-+])", "", text),  # dateutil inverts the sign of UTC+1
            default=EPOCH,
            dayfirst=day_first and bool(ambiguous),
            tzinfos=lambda _, offset: offset or 0,
        )
    except (ValueError, OverflowError):
        return np.nan
    # dateutil swaps day and month when the requested order is invalid.
    if ambiguous and int(ambiguous[1]) != (parsed.day if day_first else parsed.month):
        return np.nan
    return float(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp())


def select_date_order(times: Array, row_numbers: Array) -> Array:
    """Choose between the day-first and month-first columns that `parse_times` returns.

    Select the column with more valid dates. If both are valid and sort the rows alike, select the
    one with the shorter duration: the other has a gap of a month at every midnight.

    Raises:
        DatasetError: Both columns are valid and they sort the rows differently.
    """
    columns = times[:, 0], times[:, 1]
    if np.array_equal(*columns, equal_nan=True):
        return columns[0].copy()
    invalid_counts = np.isnan(times).sum(axis=0)
    if invalid_counts[0] != invalid_counts[1]:
        return columns[invalid_counts.argmin()].copy()
    orders = np.argsort(times, axis=0, kind="stable")
    if len(conflicts := np.flatnonzero(orders[:, 0] != orders[:, 1])):
        first_row, second_row = sorted(row_numbers[orders[conflicts[0]]])
        raise DatasetError(
            f"The order of rows {first_row} and {second_row} depends on whether their dates are "
            "day/month or month/day. Write dates as YYYY-MM-DD."
        )
    return min(columns, key=lambda column: np.nanmax(column) - np.nanmin(column)).copy()
