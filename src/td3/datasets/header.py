"""Locates the header among the first rows of a text table or a worksheet."""

import re
from typing import NamedTuple

from td3.datasets.columns import ColumnIndices, ColumnSelection
from td3.errors import DatasetError

MAX_HEADER_ROW = 100
NUMBER_PATTERN = re.compile(r"\s*([-+−]?[.,]?\d[\d.,\s']*(e[-+]?\d+)?|nan|true|false)\s*", re.I)


class Header(NamedTuple):
    """The column names of a table and the position of its data."""

    names: list[str]
    columns: ColumnIndices
    rows: list[list[str]]  # the row of names and any rows of units, which may recur in the data
    data_start: int  # the index of the first data row


def is_mostly_numeric(cells: list[str]) -> bool:
    """Return whether at least half of the non-blank `cells`, and at least one, are numbers."""
    matches = [bool(NUMBER_PATTERN.fullmatch(cell)) for cell in cells if cell.strip()]
    return 0 < len(matches) <= 2 * sum(matches)


def find_header_index(rows: list[list[str]], selection: ColumnSelection) -> int | None:
    """Return the index of the row of column names, or `None` if `rows` has only data."""
    keys = {key for role_keys in selection.explicit_keys.values() for key in role_keys}
    ranks = {}
    for index, row in enumerate(rows[:MAX_HEADER_ROW]):
        names = [cell.strip() for cell in row if cell.strip()]
        # Numbers are names if they count the columns, or were selected and cannot be indices.
        column_numbers = [str(number) for number in range(len(row))]
        has_names = (
            not is_mostly_numeric(row)
            or names == column_numbers[: len(names)]
            or (keys <= set(names) and not keys <= set(column_numbers))
        )
        match_count = selection.count_header_matches(row)
        precedes_data = not any(map(is_mostly_numeric, rows[:index]))
        if has_names and len(names) > 1 and (precedes_data or match_count > 1):
            ranks[index] = match_count, len(names)
    return max(ranks, key=ranks.__getitem__, default=None)


def parse_header(rows: list[list[str]], selection: ColumnSelection) -> Header:
    """Find the header in the first `rows` of a table and resolve `selection` against it.

    Raises:
        DatasetError: The columns cannot be resolved, or there is neither a header nor an index.
    """
    header_index = find_header_index(rows, selection)
    if header_index is None:
        return create_index_header(rows, selection)
    names = [name.strip() for name in rows[header_index]]
    columns = selection.resolve_columns(names)
    data_start = header_index + 1
    value_indices = [*columns.observation, *columns.action, *columns.reward]
    for row in rows[data_start : data_start + 3]:  # units, descriptions or tag names
        if is_mostly_numeric([row[index] for index in value_indices if index < len(row)]):
            break
        data_start += 1
    else:
        data_start = header_index + 1  # no numbers follow, so these rows are invalid data
    return Header(names, columns, rows[header_index:data_start], data_start)


def create_index_header(rows: list[list[str]], selection: ColumnSelection) -> Header:
    """Name the columns of a table without a header by their indices."""
    data_start = next((index for index, row in enumerate(rows) if is_mostly_numeric(row)), None)
    if data_start is None:
        raise DatasetError(f"The first {MAX_HEADER_ROW} rows contain neither a header nor numbers.")
    names = [str(index) for index in range(len(rows[data_start]))]
    try:
        return Header(names, selection.resolve_columns(names), [], data_start)
    except DatasetError:
        raise DatasetError(
            f"The table has no header: row {data_start + 1} already holds numbers. Add a row of "
            f"names, or select columns by index from 0 to {len(names) - 1}, as in "
            "--obs-columns 0 1 --action-columns 2 --reward-column 3."
        ) from None
