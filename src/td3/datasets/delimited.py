"""Streams delimited text as batches of string cells.

chardet detects the encoding, CleverCSV the delimiter, and Arrow parses the rows.
"""

import csv
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import chardet
import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from td3.datasets.columns import ColumnSelection
from td3.datasets.header import MAX_HEADER_ROW, parse_header
from td3.datasets.table import RowBatch, Table, check_byte_count
from td3.errors import DatasetError
from td3.types import Array

DELIMITERS = [",", ";", "\t", "|", " "]
COMPRESSION_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"]
SAMPLE_LINE_COUNT = 30
BLOCK_LENGTH = 2**23  # characters
MAX_LINE_LENGTH = 2**20
SUMMARY_LABEL_PATTERN = (
    r"(?i)^\s*((sub)?totals?|(grand|\S+) total|sum|summe|gesamt|average|avg|mean|min(imum)?"
    r"|max(imum)?)\s*:?\s*$"
)


def open_text(path: Path) -> TextIO:
    """Open `path` as text, and decompress it if its suffix names a codec."""
    codec = COMPRESSION_CODECS.get(path.suffix.lower())
    with pa.input_stream(path, codec) as stream:
        encoding = chardet.detect(stream.read(2**17), include_encodings=ENCODINGS)["encoding"]
    encoding = "utf-8" if encoding == "ascii" else encoding  # only a prefix was examined
    return io.TextIOWrapper(pa.input_stream(path, codec), encoding, errors="backslashreplace")


def read_lines(text: TextIO, line_count: int) -> list[str]:
    """Read up to `line_count` lines, each within `MAX_LINE_LENGTH`."""
    lines = [line for _ in range(line_count) if (line := text.readline(MAX_LINE_LENGTH))]
    if any(len(line) == MAX_LINE_LENGTH for line in lines):
        raise DatasetError(f"A line exceeds the limit of {MAX_LINE_LENGTH:,} characters.")
    return lines


def detect_delimiter(lines: list[str], selection: ColumnSelection) -> str:
    """Detect the delimiter of `lines`, among those that best split a line into known names."""
    match_counts = np.array(
        [
            [selection.count_header_matches(re.split(f'[{d}"#]', line)) for d in DELIMITERS]
            for line in lines[:MAX_HEADER_ROW]
        ]
    )
    candidates = DELIMITERS
    if (best_count := match_counts.max()) > 1:
        header_index = match_counts.max(axis=1).argmax()
        lines = lines[header_index:]
        if not lines[0].startswith("#"):  # `numpy.savetxt` delimits its header independently
            candidates = list(
                itertools.compress(DELIMITERS, match_counts[header_index] == best_count)
            )
    sample = "".join([line for line in lines if line.strip()][-SAMPLE_LINE_COUNT:])
    dialect = clevercsv.Detector().detect(sample.replace("\0", ""), candidates)
    return str(dialect.delimiter) if dialect and dialect.delimiter in candidates else candidates[0]


class DelimitedReader:
    """Parses the header of `text` when constructed, and its rows on demand."""

    def __init__(
        self, text: TextIO, selection: ColumnSelection, delimiter: str | None = None
    ) -> None:
        self.text = text
        lines = read_lines(text, MAX_HEADER_ROW + SAMPLE_LINE_COUNT)
        if not any(line.strip() for line in lines):
            raise DatasetError("The file is empty.")
        self.delimiter = delimiter or detect_delimiter(lines, selection)

        reader = self._create_row_reader("".join(map(self._remove_comment_marker, lines)))
        rows, line_offsets = [], [0]
        for row in reader:
            rows.append(row)
            line_offsets.append(reader.line_num)
        self.header = parse_header(rows, selection)
        self.first_lines = lines[line_offsets[self.header.data_start] :]
        # Trailing delimiters can make all data rows wider than the header.
        widths = [len(row) for row in rows[self.header.data_start :] if row and not row[-1].strip()]
        is_padded = 2 * len(widths) > len(rows) - self.header.data_start
        self.width = max(len(self.header.names), statistics.mode(widths) if is_padded else 0)
        self.skipped_row_counts = Counter(
            "units" if any(row) else "empty" for row in self.header.rows[1:]
        )

    def create_table(self) -> Table:
        """Return the table, whose batches read from `text`."""
        return Table(
            self.header.names,
            self.header.columns,
            self._iterate_batches(),
            "," if self.delimiter == ";" else ".",
            self.skipped_row_counts,
        )

    def _remove_comment_marker(self, line: str) -> str:
        """Remove the `# ` that `numpy.savetxt` writes before a header."""
        if not (marker := re.match(r"# *(?=[^\s,;|])", line)):
            return line
        # Its `header` is often comma-separated while its `delimiter` defaults to a space.
        return line[marker.end() :].replace(",", " " if self.delimiter == " " else ",")

    def _collapse_spaces(self, block: str) -> str:
        if self.delimiter != " ":
            return block
        return re.sub(r"(?m)^ +| +$| +(?= )", "", block)

    def _create_row_reader(self, block: str) -> Any:
        lines = io.StringIO(self._collapse_spaces(block))
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)

    def _iterate_blocks(self) -> Iterator[str]:
        """Yield the data as blocks of complete rows."""
        prefix, total_length = "".join(self.first_lines), 0
        while block := "".join([prefix, self.text.read(BLOCK_LENGTH), *read_lines(self.text, 1)]):
            if '"' in block and block.count('"') % 2:  # the block ends inside a multi-line cell
                for _ in range(1000):
                    block += (line := "".join(read_lines(self.text, 1)))
                    if line.count('"') % 2:
                        break
            prefix, total_length = "", total_length + len(block)
            check_byte_count(total_length)
            yield block

    def _iterate_batches(self) -> Iterator[RowBatch]:
        first_row_number = self.header.data_start + 1
        for block in self._iterate_blocks():
            table, is_truncated = self._parse_block(block, first_row_number)
            row_numbers = np.arange(len(table)) + first_row_number
            first_row_number += len(table)
            if '"' in block:
                self._check_unclosed_quotes(table, row_numbers)
            is_data = ~self._find_non_data_rows(table, is_truncated)
            if not is_data.all():
                table, row_numbers = table.filter(is_data), row_numbers[is_data]
            cells = {index: table.column(index) for index in self.header.columns.used}
            yield RowBatch(cells, row_numbers)

    def _parse_block(self, block: str, first_row_number: int) -> tuple[pa.Table, Array]:
        """Return the cells of `block`, null where empty, and a mask of the truncated rows."""
        names = [str(index) for index in range(self.width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(self._collapse_spaces(block).encode()),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    ignore_empty_lines=False,
                    newlines_in_values='"' in block,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
            padding = table.columns[len(self.header.names) :]
            if all(cells.null_count == len(cells) for cells in padding):
                return table, np.zeros(len(table), bool)
        except pa.ArrowInvalid:
            pass  # Arrow requires the same number of cells in every row
        return self._parse_ragged_block(block, first_row_number)

    def _parse_ragged_block(self, block: str, first_row_number: int) -> tuple[pa.Table, Array]:
        rows = list(self._create_row_reader(block))
        is_truncated = np.zeros(len(rows), bool)
        name_count, last_used_index = len(self.header.names), self.header.columns.used[-1]
        for index, row in enumerate(rows):
            if not "".join(row).strip() or (row[0].startswith("#") and len(row) != self.width):
                row.clear()
            elif "".join(row[name_count:]).strip() or (
                # An unquoted delimiter may have shifted the cells into an empty last column.
                len(row) > self.width and last_used_index < name_count - 1
            ):
                raise DatasetError(
                    f"Row {first_row_number + index} has {len(row)} cells, but the header has "
                    f"{name_count}. Quote any cell that contains {self.delimiter!r}: {row!r:.200}"
                )
            elif len(row) < name_count:
                is_unterminated = index == len(rows) - 1 and not block.endswith("\n")
                if len(row) - is_unterminated <= last_used_index and "\n" not in "".join(row):
                    is_truncated[index] = True  # any of its cells may be incomplete or shifted
                    row.clear()
        columns = {
            str(index): pa.array([(row[index:] or [""])[0] or None for row in rows], pa.string())
            for index in range(name_count)
        }
        return pa.table(columns), is_truncated

    def _check_unclosed_quotes(self, table: pa.Table, row_numbers: Array) -> None:
        """Reject a cell that contains a line break and a complete row's delimiters."""
        for cells in table.columns:
            for index in find_true_indices(pc.match_substring(cells, "\n")):
                if cells[index].as_py().count(self.delimiter) >= len(self.header.names) - 1:
                    raise DatasetError(
                        f"Row {row_numbers[index]} has an unclosed quote, so one cell contains "
                        "the following rows. Close or remove the quote."
                    )

    def _find_non_data_rows(self, table: pa.Table, is_truncated: Array) -> Array:
        """Return a mask of the empty rows, repeated headers and summary rows, and count them."""
        columns = self.header.columns
        blank_row = dict.fromkeys(range(table.num_columns), "")
        matches = [("empty", find_equal_rows(table, blank_row))]
        for offset, row in enumerate(self.header.rows):
            indices = find_equal_rows(table, {i: row[i] for i in columns.used if i < len(row)})
            if offset:  # a row of units recurs only below the row of names
                indices = np.intersect1d(indices, matches[-1][1] + 1)
            matches.append(("repeated header", indices))
        for index in {0, *columns.episode, *columns.time}:
            # In a categorical column, a label such as "max" is data.
            first_cell = table.column(index)[0].as_py() or ""
            if index in columns.episode or not first_cell.replace(" ", "").isalpha():
                matches.append(("summary", find_summary_labels(table.column(index))))

        is_skipped = np.zeros(len(table), bool)
        for kind, indices in matches:
            new_indices = indices[~is_skipped[indices] & ~is_truncated[indices]]
            self.skipped_row_counts[kind] += len(new_indices)
            is_skipped[new_indices] = True
        return is_skipped


def find_true_indices(mask: Any) -> Array:
    """Return the indices at which an Arrow array of nullable booleans is true."""
    return np.flatnonzero(mask.fill_null(False).to_numpy())


def find_summary_labels(cells: Any) -> Array:
    """Return the indices of labels such as `Total`, except those that repeat in adjacent rows."""
    indices = find_true_indices(pc.match_substring_regex(cells, SUMMARY_LABEL_PATTERN))
    labels = cells.take(indices).to_numpy()
    is_repeated = (np.diff(indices) == 1) & (labels[1:] == labels[:-1])
    return np.setdiff1d(indices, [*indices[1:][is_repeated], *indices[:-1][is_repeated]])


def find_equal_rows(table: pa.Table, expected: dict[int, str]) -> Array:
    """Return the indices of the rows whose cells equal `expected`, apart from padding."""
    indices, padding = np.arange(len(table)), " \t\u00a0\ufeff#"
    for column_index, value in expected.items():
        cells = table.column(column_index)
        cells = cells if len(indices) == len(table) else cells.take(indices)
        is_equal = pc.equal(pc.utf8_trim(cells.fill_null(""), padding), value.strip(padding))
        if not len(indices := indices[find_true_indices(is_equal)]):
            break
    return indices
