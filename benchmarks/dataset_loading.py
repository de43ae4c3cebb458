"""Measures the time and peak memory from a table file to an agent that holds its transitions.

Usage: python benchmarks/dataset_loading.py [ROW_COUNT]

The table has Hopper-v5's dimensions: 11 observations and 3 actions, in episodes of 500 steps.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

MEASUREMENT_SCRIPT = """
import resource, sys, time
start_time = time.perf_counter()
import td3
td3.TD3(dataset=sys.argv[1])
peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
wall_seconds = time.perf_counter() - start_time
print(f"{wall_seconds:.1f} s | {time.process_time():.1f} s | {peak_gigabytes:.1f} GB", end="")
"""


def write_tables(row_count, directory):
    """Write the same `row_count` random rows to `directory` in each format."""
    rng = np.random.default_rng(0)
    names = [*(f"obs_{i}" for i in range(11)), *(f"action_{i}" for i in range(3)), "reward"]
    steps = np.arange(row_count)
    columns = {name: rng.standard_normal(row_count, np.float32) for name in names}
    columns |= {"episode": steps // 500, "terminated": steps % 1000 == 999}
    table = pa.table(columns)
    np.savez(directory / "log.npz", **columns)
    parquet.write_table(table, directory / "log.parquet")
    csv.write_csv(table, directory / "log.csv")
    strings = {name: pc.replace_substring(table[name].cast("string"), ".", ",") for name in columns}
    options = csv.WriteOptions(delimiter=";", quoting_style="none")
    csv.write_csv(pa.table(strings), directory / "decimal-commas.csv", options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row_count", type=int, nargs="?", default=1_000_000)
    row_count = parser.parse_args().row_count
    with tempfile.TemporaryDirectory(dir=".") as directory:
        # A child inherits its parent's peak memory, so the tables are written in another process.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_tables, (row_count, Path(directory)))
        print("| File | Size | Wall time | CPU time | Peak memory |\n" + "| --- " * 5 + "|")
        for path in sorted(Path(directory).iterdir()):
            command = [sys.executable, "-c", MEASUREMENT_SCRIPT, path]
            result = subprocess.check_output(command, text=True)
            print(f"| {path.name} | {path.stat().st_size / 1e6:,.0f} MB | {result} |", flush=True)


if __name__ == "__main__":
    main()
