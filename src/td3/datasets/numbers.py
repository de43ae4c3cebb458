"""Parses numbers with decimal commas, thousands separators, padding and Boolean words."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from td3.datasets.table import is_text
from td3.errors import DatasetError
from td3.types import Array

BOOLEAN_STRINGS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
GROUP_SEPARATORS = " '’\u00a0\u202f"  # besides the comma or point that is not the decimal separator
PADDING = " \t\u00a0\u200b\ufeff\"'="
FLOAT_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


class DecimalSeparatorDetector:
    """Determines one decimal separator for a file from successive batches of its cells."""

    def __init__(self, default_separator: str) -> None:
        self.default_separator = default_separator
        self.examples: set[str] = set()  # the cells that determined the result so far
        self.separator: str | None = None

    def detect_separator(self, columns: list[Any]) -> str:
        """Return the decimal separator of the string `columns` and of all earlier batches.

        Raises:
            DatasetError: The numbers can be read in two ways, or use both separators.
        """
        columns = [pa.array(sorted(self.examples), pa.string()), *columns]
        comma = self._find_number(filter_columns(columns, ","), rf"[\d.{GROUP_SEPARATORS}]*,[\d,]+")
        point = self._find_number(
            filter_columns(columns, "."), rf"[\d,{GROUP_SEPARATORS}]*\.[\d.]+"
        )
        if not (comma or point):
            return "."
        separator = "," if comma else "."
        grouped = self._find_number(
            filter_columns(filter_columns(columns, ","), "."), r"[\d.,]*(,\d{3}\.|\.\d{3},)\d+"
        )
        if grouped:
            separator = max(".,", key=grouped.rfind)
        if (comma and point and not grouped) or self.separator not in (None, separator):
            raise DatasetError(
                f"Numbers contain both commas and points, such as {comma!r} and {point!r}. Save "
                "the file with one decimal separator and no thousands separators."
            )
        # 0.125, 1234.125 and 1.25 cannot contain a thousands separator, whereas 1.125 can.
        unambiguous_pattern = (
            rf"((0|\d{{4,}}|.*[{GROUP_SEPARATORS}]\d+)?[{separator}]\d+"
            rf"|\d+[{separator}](\d\d?|\d{{4,}}|\d+[eE][-+]?\d+))"
        )
        is_expected = grouped or separator == self.default_separator
        if not (is_expected or self._find_number(columns, unambiguous_pattern)):
            raise DatasetError(
                f"In numbers such as {comma or point!r}, {separator!r} could separate thousands or "
                "decimals. Save the file with commas between cells, decimal points and no "
                "thousands separators."
            )
        self.separator = separator
        return separator

    def _find_number(self, columns: Iterable[Any], pattern: str) -> str | None:
        """Return the first cell that matches `pattern`, with any sign and exponent."""
        for cells in columns:
            is_match = pc.match_substring_regex(
                cells, rf"^\s*[-+−(]?{pattern}([eE][-+]?\d+)?[-)]?\s*$"
            )
            if (index := pc.index(is_match, True).as_py()) >= 0:
                self.examples.add(example := str(cells[index].as_py()))
                return example
        return None


def filter_columns(columns: Iterable[Any], character: str) -> Iterator[Any]:
    """Yield the string columns whose data buffer contains `character`, without a per-cell scan."""
    for cells in columns:
        chunks = cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]
        if any(character.encode() in bytes(chunk.buffers()[2] or b"") for chunk in chunks):
            yield cells


def cast_or_none(cells: Any, arrow_type: Any) -> Any:
    """Cast `cells` to `arrow_type`, or return `None` if any cell is invalid."""
    try:
        cells[:8].cast(arrow_type, safe=False)  # Arrow is slow when every cell fails
        return cells.cast(arrow_type, safe=False)
    except pa.ArrowInvalid:
        return None


def parse_numbers(cells: Any, decimal_separator: str) -> Array:
    """Convert an Arrow array to floats, with NaN for each cell that is not a number."""
    if is_text(cells):
        values = cast_or_none(replace_decimal_separator(cells, decimal_separator), pa.float64())
        if values is None:
            values = normalize_number_strings(cells, decimal_separator).cast(pa.float64())
    else:
        values = cells if cells.type == pa.float32() else cells.cast(pa.float64(), safe=False)
    return np.asarray(values.to_numpy(zero_copy_only=False))


def replace_decimal_separator(cells: Any, decimal_separator: str) -> Any:
    """Convert decimal commas to points, and invalidate the cells that had a point."""
    if decimal_separator == ".":
        return cells
    if list(filter_columns([cells], ".")):
        cells = pc.replace_substring(cells, ".", "?")
    return pc.replace_substring(cells, ",", ".")


def normalize_number_strings(cells: Any, decimal_separator: str) -> Any:
    """Rewrite each cell as a plain float literal, or as null if it is not a number."""
    distinct = pc.unique(cells)
    texts = pc.replace_substring(pc.utf8_trim(distinct, PADDING), "−", "-").cast(pa.string())
    texts = pc.replace_substring_regex(texts, r"^\((.+)\)$|^(.+)-$", r"-\1\2")  # (1.5) and 1.5-
    group_separator = f"[{'.,'.replace(decimal_separator, '')}{GROUP_SEPARATORS}]"
    grouped_pattern = rf"^[-+]?[1-9]\d?\d?({group_separator}\d{{3}})+([{decimal_separator}]\d*)?$"
    ungrouped = pc.replace_substring_regex(texts, group_separator, "")
    texts = pc.if_else(pc.match_substring_regex(texts, grouped_pattern), ungrouped, texts)
    boolean_indices = pc.index_in(pc.utf8_lower(texts), pa.array(BOOLEAN_STRINGS))
    texts = pc.coalesce(pa.array(BOOLEAN_STRINGS.values()).take(boolean_indices), texts)
    texts = replace_decimal_separator(texts, decimal_separator)
    texts = pc.if_else(pc.match_substring_regex(texts, FLOAT_PATTERN), texts, None)
    return pc.take(texts, pc.index_in(cells, distinct))
