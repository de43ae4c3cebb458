"""Opens each supported file format as a `Table`."""

import contextlib
import csv
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook

from td3.datasets.columns import ColumnSelection, format_names
from td3.datasets.delimited import COMPRESSION_CODECS, DelimitedReader, open_text
from td3.datasets.table import RowBatch, Table, check_byte_count, check_row_count
from td3.errors import DatasetError
from td3.types import Array

BATCH_ROW_COUNT = 2**16
MAX_WORKBOOK_BYTE_COUNT = 1_000_000_000  # uncompressed; a worksheet is not streamed
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", "", *COMPRESSION_CODECS)
READ_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    csv.Error,
    zlib.error,
    zipfile.BadZipFile,
    pa.ArrowException,
    CalamineError,
)


@contextlib.contextmanager
def open_table(path: Path, selection: ColumnSelection) -> Iterator[Table]:
    """Open `path` in the format that its suffix names.

    Raises:
        DatasetError: The format is unsupported, or opening or iterating over the table fails.
    """
    suffix = path.suffix.lower()
    check_byte_count(path.stat().st_size)
    try:
        if suffix in TEXT_SUFFIXES:
            with open_text(path) as text:
                yield DelimitedReader(text, selection).create_table()
        elif suffix in (".parquet", ".pq"):
            with parquet.ParquetFile(path, pre_buffer=False) as file:
                yield open_parquet(file, selection)
        elif suffix == ".npz":
            yield open_npz(path, selection)
        elif suffix == ".xlsx":
            yield open_workbook(path, selection)
        else:
            raise DatasetError(
                f"The suffix {suffix!r} is not supported. Use a .csv, .csv.gz, .xlsx, .parquet or "
                ".npz file, or a Minari dataset."
            )
    except DatasetError:
        raise
    except READ_ERRORS as error:
        raise DatasetError(f"Cannot read the file: {error}") from error


def open_parquet(file: parquet.ParquetFile, selection: ColumnSelection) -> Table:
    """Stream the used columns of `file`. Row numbers start at 1."""
    check_row_count(file.metadata.num_rows)
    header = file.schema_arrow.names
    columns = selection.resolve_columns(header)

    def iterate_batches() -> Iterator[RowBatch]:
        row_count = 0
        for batch in file.iter_batches(BATCH_ROW_COUNT, columns=[header[i] for i in columns.used]):
            cells = {index: batch.column(header[index]) for index in columns.used}
            yield RowBatch(cells, np.arange(len(batch)) + row_count + 1)
            row_count += len(batch)

    return Table(header, columns, iterate_batches())


def open_npz(path: Path, selection: ColumnSelection) -> Table:
    """Read each used array as a column, without unpickling. Row numbers start at 0."""
    check_byte_count(get_uncompressed_size(path))
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        header = archive.files
        columns = selection.resolve_columns(header)
        arrays = {index: np.atleast_1d(archive[header[index]]) for index in columns.used}
    lengths = {header[index]: len(array) for index, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise DatasetError(f"Each array needs one row per step, but their lengths are {lengths}.")

    def iterate_batches(row_count: int) -> Iterator[RowBatch]:
        for start in range(0, row_count, BATCH_ROW_COUNT):
            stop = min(start + BATCH_ROW_COUNT, row_count)
            cells = {index: convert_to_arrow(array[start:stop]) for index, array in arrays.items()}
            yield RowBatch(cells, np.arange(start, stop))

    return Table(header, columns, iterate_batches(max(lengths.values())))


def convert_to_arrow(array: Array) -> Any:
    """Convert `array` to an Arrow column, with a list per row if a row has several values."""
    if array.size == len(array):
        return pa.array(array.ravel())
    return pa.FixedSizeListArray.from_arrays(array.ravel(), array[0].size or 1)


def open_workbook(path: Path, selection: ColumnSelection) -> Table:
    """Read the one worksheet that has the selected columns."""
    check_byte_count(get_uncompressed_size(path), MAX_WORKBOOK_BYTE_COUNT)
    tables, errors = {}, []
    with CalamineWorkbook.from_path(path) as workbook:
        for name in workbook.sheet_names:
            text = io.StringIO()
            rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            csv.writer(text, lineterminator="\n").writerows(map(format_cells, rows))
            text.seek(0)
            try:
                tables[name] = DelimitedReader(text, selection, delimiter=",").create_table()
            except DatasetError as error:
                errors.append(f"Worksheet {name!r}: {error}")
    if len(tables) > 1:
        raise DatasetError(
            f"Worksheets {format_names(list(tables))} all have the selected columns. Merge them, "
            "or save one as a separate file."
        )
    if not tables:
        raise DatasetError("\n".join(errors))
    return tables.popitem()[1]


def format_cells(row: list[Any]) -> list[str]:
    """Format worksheet cells as a spreadsheet shows them, with no `.0` after an integer."""
    return [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]


def get_uncompressed_size(path: Path) -> int:
    """Return the total size in bytes of the members of a ZIP archive."""
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
