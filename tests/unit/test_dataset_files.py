"""Every notation of a table gives the same transitions, or an error that names the cause."""

import csv
import gzip
import io
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from td3 import read_log
from td3.datasets import delimited
from td3.errors import DatasetError

CLEAN_CSV = """\
episode,température,niveau,valve,reward,terminated
a,350.5,0.25,1.5,-1,0
a,351,0.5,2,-2,0
a,352,0.75,3,-3,1
b,1300.125,1,4,-4,0
b,301,2,5.5,-5,0
b,302,3,4,-6,0
"""
EUROPEAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
HEADER, *DATA_LINES = CLEAN_CSV.splitlines()
COLUMN_NAMES = ["température", "niveau"], ["valve"]
EXPECTED_TRANSITIONS = [
    [[350.5, 0.25], [351, 0.5], [352, 0.75], [1300.125, 1], [301, 2]],
    [[1.5], [2], [3], [4], [5.5]],
    [-1, -2, -3, -4, -5],
    [[351, 0.5], [352, 0.75], [352, 0.75], [301, 2], [302, 3]],
    [False, False, True, False, False],
    [0, 1, 1, 0, 1],
]


def write_file(directory, content, name="log.CSV"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def get_transitions(log):
    return [array.tolist() for array in log.transitions]


EQUIVALENT_FILES = {
    "clean": CLEAN_CSV,
    "bom-crlf": EUROPEAN_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cp1252": EUROPEAN_CSV.encode("cp1252"),
    "utf-16-tabs": EUROPEAN_CSV.replace(";", "\t").encode("utf-16"),
    "utf-8-minus-sign": CLEAN_CSV.replace("-", "−"),
    "quoted-decimal-commas": "\n".join(
        ",".join(f'"{cell}"' for cell in line.split(";")) for line in EUROPEAN_CSV.split()
    ),
    "title-empty-rows": "Plant 4; reward study, May\n\n"
    + EUROPEAN_CSV.replace("\nb;301", "\n;;;;;\n\n  \nb;301"),
    "99-title-rows": "Exported by the historian, unit 4\n" * 99 + EUROPEAN_CSV,
    "sep-directive": "sep=;\n" + EUROPEAN_CSV,
    "multi-line-name": CLEAN_CSV.replace("episode,", '"episode\n",', 1),
    "thousands-point": EUROPEAN_CSV.replace("1300,", "1.300,"),
    "thousands-space": EUROPEAN_CSV.replace("1300,", "1\u00a0300,").replace("-", "−"),
    "thousands-comma": CLEAN_CSV.replace("1300.125", '"1,300.125"'),
    "accounting-signs": CLEAN_CSV.replace("-1", "(1)").replace("-2", "2-"),
    "nul-padding": CLEAN_CSV + "\0" * 100,
    "padded-cr": CLEAN_CSV.replace(",", " , ").replace("\n", "\r"),
    "boolean-words": CLEAN_CSV.upper().replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
    "multi-line-cells": "\n".join([f"{HEADER},n", *(f'{row},"a, b\nc"' for row in DATA_LINES)]),
    "nfd-empty-columns": CLEAN_CSV.replace("é", "e\u0301").replace("\n", ",,\n"),
    "trailing-commas": "\n".join([HEADER, *(f"{line}," for line in DATA_LINES)]),
    "some-trailing-commas": CLEAN_CSV.replace("-2,0", "-2,0,"),
    "omitted-last-cell": CLEAN_CSV.replace("terminated", "terminated,note"),
    "interleaved": "\n".join([HEADER, *(DATA_LINES[index] for index in (0, 3, 1, 4, 2, 5))]),
    "units-row": CLEAN_CSV.replace("terminated\n", "terminated\n,°C,m3/h,%,1,-\n"),
    "repeated-header": CLEAN_CSV.replace("b,301", f"{HEADER}\nb,301"),
    "comments": "# export\n" + CLEAN_CSV.replace("b,301", "# shift change\nb,301"),
    "spaces": CLEAN_CSV.replace(",", " "),
    "aligned-spaces": "\n".join(
        "".join(cell.rjust(12) for cell in line.split(",")) for line in CLEAN_CSV.split()
    ),
    "total-row": CLEAN_CSV + "Total,2956.625,7.5,20,-21,1\n",
    "no-last-action": CLEAN_CSV.replace("3,4,-6,0", "3,,,"),
    "truncated-last-line": CLEAN_CSV + "b,30",
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_csv_notation_does_not_change_transitions(tmp_path, name):
    log = read_log(write_file(tmp_path, EQUIVALENT_FILES[name]), *COLUMN_NAMES)
    assert get_transitions(log) == EXPECTED_TRANSITIONS
    assert (log.spaces.action.low, log.spaces.action.high) == (1.5, 5.5)


@pytest.mark.parametrize("block_length", [1, 50, 333])
def test_block_boundaries_do_not_change_transitions(tmp_path, monkeypatch, block_length):
    monkeypatch.setattr(delimited, "BLOCK_LENGTH", block_length)
    lines = [f'{step};{step % 2 / 4 * (step > 80):g};0;"a\nb"' for step in range(100)]
    content = "\n".join(["obs;action;reward;note", *lines]).replace(".", ",")
    transitions = read_log(write_file(tmp_path, content)).transitions
    assert transitions.next_observation[:, 0].tolist() == list(range(1, 100))
    assert transitions.action[-2:, 0].tolist() == [0.25, 0]
    with pytest.raises(DatasetError, match="both commas and points"):
        read_log(write_file(tmp_path, content + "\n1.5;0;0;"))
    with pytest.raises(DatasetError, match="Row 102 has 5 cells"):
        read_log(write_file(tmp_path, content + "\n1;0;0;a;b"))


INVALID_FILES = {
    "Row 6 has 7 cells": CLEAN_CSV.replace("5.5", "5,5"),
    "Row 6 has 8 cells": CLEAN_CSV.replace("\n", ",\n").replace("5.5", "5,5"),
    "both commas and points": EUROPEAN_CSV.replace(";351;", ";1.351;"),
    "',' could separate": "température\tniveau\tvalve\treward\n1,300\t1\t2\t3\n4\t5\t6\t7",
    "'.' could separate": "température;niveau;valve;reward\n1.300;1;2;3\n950;5;6;7",
    "termination or truncation": CLEAN_CSV.replace("terminated", "Done"),
    "No column is named 'niveau'": CLEAN_CSV.replace("niveau", "level"),
    "--reward-column, or compute it with --reward-function": CLEAN_CSV.replace("reward", "gain"),
    "could each be the reward": CLEAN_CSV.replace("terminated", "Rewards"),
    "Row 3 has an unclosed quote": CLEAN_CSV.replace("\n", ",x\n").replace("2,0,x", '2,0,"x'),
    "no header: row 1 already holds numbers": "\n".join(DATA_LINES),
    "no rows": HEADER,
    "is empty": "",
    "line exceeds the limit": "x" * 2**21,
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_csv_error_names_cause(tmp_path, message):
    with pytest.raises(DatasetError, match=message):
        read_log(write_file(tmp_path, INVALID_FILES[message]), *COLUMN_NAMES)


def test_utf8_name_is_not_decoded_as_cp1252(tmp_path):
    log = read_log(write_file(tmp_path, "Δp,action,reward\n−0.0165,0,0\n1,1,0\n"), ["Δp"])
    assert log.transitions.observation.tolist() == [[np.float32(-0.0165)]]


def test_utf8_after_long_ascii_prefix_is_decoded(tmp_path):
    content = "obs,action,reward\n" + "0,0,0\n" * 30_000 + "−1,1,0\n"
    assert read_log(write_file(tmp_path, content)).transitions.next_observation[-1] == -1


@pytest.mark.parametrize(("delimiter", "header_delimiter"), [",,", "  ", " ,"])
def test_savetxt_output_with_and_without_header(tmp_path, delimiter, header_delimiter):
    values, path = np.random.default_rng(0).normal(size=(8, 5)), tmp_path / "log.txt"
    header = header_delimiter.join(["obs0", "obs1", "obs2", "action", "reward"])
    np.savetxt(path, values, delimiter=delimiter, header=header)
    with_header = read_log(path)
    assert np.array_equal(with_header.transitions.observation, np.float32(values[:-1, :3]))
    np.savetxt(path, values, delimiter=delimiter)
    without_header = read_log(path, [0, 1, 2], ["3"], reward_column=4)
    assert get_transitions(without_header) == get_transitions(with_header)


def write_workbook(path, sheets):
    with xlsxwriter.Workbook(path, {"strings_to_numbers": True}) as workbook:
        for name, content in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, line in enumerate(content.splitlines()):
                sheet.write_row(index + 2, 1, line.split(","))
    return path


def create_arrays():
    values = np.array([line.split(",")[1:] for line in DATA_LINES], float)
    arrays = {"observations": values[:, :2], "actions": values[:, 2], "Rewards": values[:, 3]}
    return arrays | {"terminals": values[:, 4] > 0, "episode": np.array([*"aaabbb"])}


def test_all_formats_give_same_transitions(tmp_path):
    arrays = create_arrays()
    np.savez(tmp_path / "log.npz", **arrays, notes=np.array({"never": "unpickled"}))
    columns = {name: array.tolist() for name, array in arrays.items()}
    columns["episode"] = pa.array(columns["episode"]).dictionary_encode()
    parquet.write_table(pa.table(columns), tmp_path / "log.pq")
    write_file(tmp_path, gzip.compress(CLEAN_CSV.encode()), "log.csv.GZ")
    write_workbook(tmp_path / "log.xlsx", {"Notes": "Unit 4,May", "Empty": "", "Data": CLEAN_CSV})
    for name in ("log.npz", "log.pq"):
        assert get_transitions(read_log(tmp_path / name)) == EXPECTED_TRANSITIONS
    for name in ("log.csv.GZ", "log.xlsx"):
        assert get_transitions(read_log(tmp_path / name, *COLUMN_NAMES)) == EXPECTED_TRANSITIONS


def test_invalid_binary_file_error_names_cause(tmp_path):
    arrays = create_arrays()
    np.savez(tmp_path / "pickled.npz", **arrays | {"actions": np.array([{}] * 6)})
    np.savez(tmp_path / "uneven.npz", **arrays | {"actions": arrays["actions"][1:]})
    np.savez(tmp_path / "vector.npz", **arrays | {"Rewards": arrays["observations"]})
    write_file(tmp_path, (tmp_path / "uneven.npz").read_bytes()[:200], "truncated.npz")
    write_file(tmp_path, gzip.compress(CLEAN_CSV.encode())[:-20], "truncated.csv.gz")
    write_file(tmp_path, CLEAN_CSV, "text.xlsx")
    write_workbook(tmp_path / "two.xlsx", dict.fromkeys("AB", "obs,action,reward\n1,2,3"))
    for name, observations in {"ragged": [[1, 2], [3]], "struct": [{"x": 1}, {"x": 2}]}.items():
        table = pa.table({"obs": observations, "action": [0, 1], "reward": [0, 0]})
        parquet.write_table(table, tmp_path / f"{name}.pq")
    for name, message in {
        "pickled.npz": "pickle",
        "uneven.npz": "lengths",
        "vector.npz": "reward must be a scalar",
        "truncated.npz": "Cannot read",
        "truncated.csv.gz": "Cannot read",
        "text.xlsx": "Cannot read",
        "two.xlsx": "Worksheets 'A', 'B'",
        "ragged.pq": "Row 2, column 'obs' has 1 values",
        "struct.pq": "has type struct",
    }.items():
        with pytest.raises(DatasetError, match=message):
            read_log(tmp_path / name)


TIME_FORMATTERS = [
    datetime.isoformat,
    lambda time: time.astimezone(timezone(timedelta(hours=time.minute % 3))).isoformat(),
    lambda time: str(int(time.timestamp() * 1000)),
    *(
        lambda time, pattern=pattern: time.strftime(pattern)
        for pattern in (
            "%Y-%m-%d %H:%M:%S",
            "%Y/%m/%d %H:%M",
            "%d.%m.%Y %H:%M:%S,%f",
            "%d/%m/%y %H:%M",
            "%m/%d/%Y %I:%M:%S %p",
            "%d-%b-%y %H:%M:%S",
            "%a, %d %B %Y %H:%M:%S %z",
            "%a %b %d %H:%M:%S %Y",
            "%Y%m%dT%H%M%S",
        )
    ),
]


@pytest.mark.slow
@settings(max_examples=100)
@given(st.randoms(use_true_random=True))
def test_random_dialect_gives_known_transitions(tmp_path_factory, random):
    delimiter, format_time = random.choice(",;\t| "), random.choice(TIME_FORMATTERS)
    decimal_separator = random.choice(".,")
    rows, expected, time = [], [], datetime(2024, 1, 31, 23, 30, tzinfo=UTC)
    for _ in range(random.randint(1, 3)):  # segments, separated by gaps in time
        steps = [
            [random.randrange(-(10**5), 10**5, 2) / 4 + 0.25 for _ in range(3)]
            for _ in range(random.randint(4, 15))
        ]
        expected += [[*step, steps[index + 1][0]] for index, step in enumerate(steps[:-1])]
        for step in steps:
            numbers = [str(value).replace(".", decimal_separator) for value in step]
            rows.append([format_time(time := time + timedelta(minutes=7)), *numbers, "é; a, b"])
        time += timedelta(hours=5)
    rows += random.sample(rows, random.choice([0, 2]))
    random.choice([list.reverse, random.shuffle, len])(rows)
    header = [["Timestamp", "obs", "Action", "reward", "note"]]
    header += random.choice([[], [["UTC", "°C", "m3/h", "EUR", "-"]]])
    rows.insert(random.randrange(len(rows)), random.choice([[], header[0]]))
    column_order = random.sample(range(5), 5)

    text = io.StringIO()
    text.write(random.choice(["", "Export, unit 4; May\r\n\r\n"]))
    csv.writer(
        text,
        delimiter=delimiter,
        quoting=random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=random.choice(["\n", "\r\n"]),
    ).writerows([row[index] for index in column_order] if row else [] for row in header + rows)
    content = text.getvalue().encode(random.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    transitions = read_log(write_file(tmp_path_factory.getbasetemp(), content)).transitions
    assert np.column_stack(transitions[:4]).tolist() == expected
