"""Converts the batches of a `Table` to one NumPy array per role, one batch at a time."""

from collections import Counter, defaultdict
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from td3.datasets.columns import FLAG_ROLES, VECTOR_ROLES
from td3.datasets.numbers import DecimalSeparatorDetector, parse_numbers
from td3.datasets.precision import RoundingTracker
from td3.datasets.table import RowBatch, Table, check_row_count, is_text
from td3.datasets.timestamps import holds_dates_or_times, parse_times, select_date_order
from td3.errors import DatasetError
from td3.types import Array
from td3.utils.resources import get_cpu_count

MISSING_LABEL = -1


@dataclass
class Rows:
    """The parsed rows of a table, in file order."""

    values: dict[str, Array]  # `[row, feature]` by numeric role, with NaN for invalid cells
    row_numbers: Array
    episode_ids: Array | None  # in order of first appearance, or `MISSING_LABEL`
    episode_labels: list[Any]  # by episode id
    times: Array | None  # NaN for invalid cells
    feature_names: dict[str, list[str]]  # by numeric role
    invalid_cell_description: str  # of the first invalid cell in the column that has the most
    rounding: RoundingTracker  # of the observations

    def get_flags(self, *roles: str) -> Array:
        """Return a mask of the rows in which any flag of `roles` is set."""
        mask = np.zeros(len(self.row_numbers), bool)
        for role in self.values.keys() & roles:
            mask |= (self.values[role] == 1).any(axis=1)
        return mask

    def find_complete(self, *roles: str) -> Array:
        """Return a mask of the rows in which all values of `roles` are valid."""
        mask = np.ones(len(self.row_numbers), bool)
        for role in self.values.keys() & roles:
            if np.isnan(self.values[role].min()):
                mask &= ~np.isnan(self.values[role]).any(axis=1)
        return mask


class RowParser:
    """Parses `table`, and stores its observations as `observation_dtype`."""

    def __init__(self, table: Table, observation_dtype: type[np.floating[Any]]) -> None:
        self.table = table
        self.dtypes: dict[str, Any] = defaultdict(
            lambda: np.float32,
            dict.fromkeys(("observation", "next_observation"), observation_dtype),
            **dict.fromkeys(("row_number", "episode"), np.int32),
            time=np.float64,
        )
        # A bytearray grows in place, whereas concatenating batches would double peak memory.
        self.buffers: dict[str, bytearray] = defaultdict(bytearray)
        self.separator_detector = DecimalSeparatorDetector(table.default_decimal_separator)
        self.rounding = RoundingTracker()
        self.episode_ids: dict[Any, int] = {}
        self.widths: dict[int, int] = {}  # the number of features in each column of lists
        self.invalid_counts: Counter[int] = Counter()
        self.invalid_examples: dict[int, str] = {}

    def parse_rows(self) -> Rows:
        """Consume the table's batches.

        Raises:
            DatasetError: The table has no rows, too many rows, or a column of an unsupported type.
        """
        row_count = 0
        with ThreadPoolExecutor(get_cpu_count()) as executor:
            for batch in self.table.batches:
                check_row_count(row_count := row_count + len(batch.row_numbers))
                if len(batch.row_numbers):
                    self._append_batch(batch, executor)
        if not row_count:
            raise DatasetError("The table has no rows below its header.")
        pa.default_memory_pool().release_unused()

        arrays = {
            role: np.frombuffer(self.buffers.pop(role), self.dtypes[role]).reshape(row_count, -1)
            for role in list(self.buffers)
        }
        row_numbers = arrays.pop("row_number")[:, 0]
        episode_ids = arrays.pop("episode")[:, 0] if "episode" in arrays else None
        times = select_date_order(arrays.pop("time"), row_numbers) if "time" in arrays else None
        feature_names = {
            role: [name for index in indices for name in self._get_feature_names(index)]
            for role, indices in self.table.columns.numeric_roles.items()
        }
        examples = [self.invalid_examples[index] for index, _ in self.invalid_counts.most_common(1)]
        return Rows(
            arrays,
            row_numbers,
            episode_ids,
            list(self.episode_ids),
            times,
            feature_names,
            "".join(examples),
            self.rounding,
        )

    def _get_feature_names(self, column_index: int) -> list[str]:
        name, width = self.table.header[column_index].strip(), self.widths.get(column_index, 1)
        return [name] if width == 1 else [f"{name}[{index}]" for index in range(width)]

    def _append_values(self, role: str, values: Array) -> None:
        self.buffers[role] += np.ascontiguousarray(values, self.dtypes[role]).data

    def _append_batch(self, batch: RowBatch, executor: Executor) -> None:
        columns = self.table.columns
        for index, cells in batch.cells.items():
            if pa.types.is_dictionary(cells.type):
                batch.cells[index] = cells.dictionary_decode()
        indices = sorted({i for indices in columns.numeric_roles.values() for i in indices})
        numeric_times = [i for i in columns.time if not holds_dates_or_times(batch.cells[i])]
        separator = self.separator_detector.detect_separator(
            [batch.cells[i] for i in indices + numeric_times if is_text(batch.cells[i])]
        )
        results = executor.map(lambda index: self._parse_column(batch, index, separator), indices)
        features = dict(zip(indices, results, strict=True))
        for role, role_indices in columns.numeric_roles.items():
            values = np.vstack(
                [self._mask_invalid(batch, i, role, features[i]) for i in role_indices]
            )
            if role == "observation":
                self.rounding.add_batch(values)
            self._append_values(role, values.T)
        self._append_values("row_number", batch.row_numbers)
        if columns.episode:
            self._append_values("episode", self._encode_labels(batch, columns.episode[0]))
        if columns.time:
            times = parse_times([batch.cells[index] for index in columns.time], separator)
            self._record_invalid(batch, columns.time[0], np.isnan(times).all(axis=1), "a time")
            self._append_values("time", times)

    def _parse_column(self, batch: RowBatch, column_index: int, separator: str) -> Array:
        """Return a column as `[feature, row]`."""
        cells = batch.cells[column_index]
        try:
            if pa.types.is_nested(cells.type):
                return self._parse_list_column(batch, column_index)
            return parse_numbers(cells, separator)[None]
        except pa.ArrowException:
            raise DatasetError(
                f"Column {self.table.header[column_index]!r} has type {cells.type}, but numbers or "
                "lists of numbers are required."
            ) from None

    def _parse_list_column(self, batch: RowBatch, column_index: int) -> Array:
        """Flatten nested lists to `[feature, row]`, with NaN for a null or empty list."""
        cells, name = batch.cells[column_index], self.table.header[column_index]
        row_indices = np.arange(len(cells))  # the row of each element of `cells`
        while pa.types.is_nested(cells.type):
            row_indices = np.repeat(row_indices, pc.list_value_length(cells).fill_null(0))
            cells = pc.list_flatten(cells)
        values = parse_numbers(cells, ".")
        lengths = np.bincount(row_indices, minlength=len(batch.row_numbers))
        width = self.widths.setdefault(column_index, max(1, lengths[(lengths > 0).argmax()]))
        if len(ragged := np.flatnonzero((lengths != width) & (lengths > 0))):
            raise DatasetError(
                f"Row {batch.row_numbers[ragged[0]]}, column {name!r} has {lengths[ragged[0]]} "
                f"values, but earlier rows have {width}."
            )
        if lengths.all():
            return values.reshape(-1, width).T
        padded = np.full((len(lengths), width), np.nan)
        padded[lengths > 0] = values.reshape(-1, width)
        return padded.T

    def _mask_invalid(self, batch: RowBatch, column_index: int, role: str, values: Array) -> Array:
        """Return `values` with NaN for each value that is invalid in `role`."""
        if len(values) > 1 and role not in (*VECTOR_ROLES, "next_observation"):
            raise DatasetError(
                f"Column {self.table.header[column_index]!r} has {len(values)} values per row, "
                f"but the {role} must be a scalar."
            )
        if role in FLAG_ROLES:
            is_valid, expected = (values == 0) | (values == 1), "true, false, 1 or 0"
        else:
            is_valid, expected = np.abs(values) <= np.finfo(np.float32).max, "a finite number"
        if is_valid.all():
            return values
        self._record_invalid(batch, column_index, ~is_valid.all(axis=0), expected)
        return np.where(is_valid, values, np.nan)

    def _encode_labels(self, batch: RowBatch, column_index: int) -> Array:
        cells = batch.cells[column_index]
        if pa.types.is_nested(cells.type):
            values = self._parse_column(batch, column_index, ".")
            cells = pa.array(self._mask_invalid(batch, column_index, "episode", values)[0])
        distinct = pc.unique(cells)
        labels = [v.strip() if isinstance(v, str) else v for v in distinct.to_pylist()]
        distinct_ids = [
            MISSING_LABEL
            if str(label).lower() in ("", "none", "nan")
            else self.episode_ids.setdefault(label, len(self.episode_ids))
            for label in labels
        ]
        episode_ids: Array = np.array(distinct_ids)[np.asarray(pc.index_in(cells, distinct))]
        self._record_invalid(batch, column_index, episode_ids == MISSING_LABEL, "a label")
        return episode_ids

    def _record_invalid(
        self, batch: RowBatch, column_index: int, is_invalid: Array, expected: str
    ) -> None:
        if not is_invalid.any():
            return
        self.invalid_counts[column_index] += int(is_invalid.sum())
        cell = batch.cells[column_index][row_index := int(is_invalid.argmax())].as_py()
        content = (
            "has no value" if cell is None or not str(cell).strip() else f"holds {cell!r:.200}"
        )
        self.invalid_examples.setdefault(
            column_index,
            f"Row {batch.row_numbers[row_index]}, column {self.table.header[column_index]!r} "
            f"{content}, but {expected} is expected.",
        )
