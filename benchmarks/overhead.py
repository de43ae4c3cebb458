"""The time and memory that td3 itself uses, optionally against another source tree.

    python benchmarks/overhead.py [CASE ...] [--release-source ../release/src]

step          td3's cost per step with one trivial environment and no updates
vector        the same per transition, with 1,024 environments in each autoreset mode
predict       one call with one observation
startup       process start to the first finished update, including the preset's random steps
subprocesses  subprocesses against in-process environments, at 0.2 ms of CPU time per step
wide, images, extractor, hindsight, offline, evaluation, resume
              throughput and peak memory
matmul        this machine's float32 matrix-product rate, and the FLOPs of one update

Each case has a new process for each source tree, and the processes take turns. Linux only.
"""

import argparse
import contextlib
import sys

from overhead_worker import CASES
from tables import format_median, format_ratio, print_row, print_table
from timing import measure_rounds
from workers import SOURCE_DIRECTORY, Worker, add_release_argument, create_td3_environ

MATMUL_OPTIONS = ("observation_dim", "action_dim", "hidden_sizes", "batch_size")


def measure_metric(workers, label, arguments):
    """Return the table row of one metric."""
    results = measure_rounds(
        workers, lambda worker: worker.send_request([label, arguments.seconds]), arguments.rounds
    )
    values = list(results.values())
    cells = [label, *map(format_median, values)]
    if len(values) == 2:
        is_rate = label.endswith("/s)")  # higher is better
        cells.append(format_ratio(*values if is_rate else reversed(values)))
    return cells


def run_case(case, sources, arguments):
    job = {"case": case, "options": {}}
    environs = [create_td3_environ(source, arguments.backend) for source in sources]
    if case == "matmul":
        job["options"] = {name: getattr(arguments, name) for name in MATMUL_OPTIONS}
        environs = [environs[0] | {"OPENBLAS_NUM_THREADS": "1"}]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Worker("overhead_worker.py", job, environ=environ))
            for environ in environs
        ]
        for label in workers[0].info:
            print_row(measure_metric(workers, label, arguments))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", choices=list(CASES), metavar="CASE")
    parser.add_argument("--backend", choices=["tensorflow", "jax"], default="tensorflow")
    parser.add_argument("--seconds", type=float, default=0.5, help="minimum duration of a turn")
    parser.add_argument("--rounds", type=int, default=3)
    add_release_argument(parser)
    matmul = parser.add_argument_group("sizes of the update in the matmul case")
    matmul.add_argument("--observation-dim", type=int, default=17)
    matmul.add_argument("--action-dim", type=int, default=6)
    matmul.add_argument("--hidden-sizes", type=int, nargs="+", default=[256, 256])
    matmul.add_argument("--batch-size", type=int, default=256)
    arguments = parser.parse_args()

    sources, header, failed_cases = [SOURCE_DIRECTORY], ["Median (range)", "td3"], []
    if arguments.release_source:
        sources.append(arguments.release_source)
        header += ["Release", "Improvement factor"]
    print_table(header)
    for case in arguments.cases or CASES:
        try:
            run_case(case, sources, arguments)
        except ChildProcessError:  # the worker has printed its traceback
            failed_cases.append(case)
    if failed_cases:
        sys.exit(f"Failed cases: {', '.join(failed_cases)}.")


if __name__ == "__main__":
    main()
