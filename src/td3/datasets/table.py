"""The interface between the file formats and the conversion of rows to transitions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from td3.datasets.columns import ColumnIndices
from td3.errors import DatasetError
from td3.types import Array

MAX_ROW_COUNT = 100_000_000
MAX_BYTE_COUNT = 20_000_000_000


class RowBatch(NamedTuple):
    """Consecutive rows of a table."""

    cells: dict[int, Any]  # an Arrow array for each used column, by header index
    row_numbers: Array  # as shown in error messages


@dataclass
class Table:
    """A table whose rows are read on demand, once."""

    header: list[str]
    columns: ColumnIndices
    batches: Iterator[RowBatch]
    default_decimal_separator: str = "."
    # The number of non-data rows of each kind. It is complete when `batches` is exhausted.
    skipped_row_counts: Counter[str] = field(default_factory=Counter)


def is_text(cells: Any) -> bool:
    """Return whether an Arrow array holds strings."""
    return bool(cells.type in (pa.string(), pa.large_string()))


def check_row_count(row_count: int) -> None:
    """Raise `DatasetError` if `row_count` exceeds `MAX_ROW_COUNT`."""
    if row_count > MAX_ROW_COUNT:
        raise DatasetError(f"The table exceeds the limit of {MAX_ROW_COUNT:,} rows. Use a subset.")


def check_byte_count(byte_count: int, limit: int = MAX_BYTE_COUNT) -> None:
    """Raise `DatasetError` if the uncompressed size `byte_count` exceeds `limit`."""
    if byte_count > limit:
        raise DatasetError(f"The data exceeds the limit of {limit / 1e9:g} GB. Use a subset.")
