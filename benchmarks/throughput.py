"""Steps per second of the whole training loop, against RLtools, SBX and Stable-Baselines3.

    python benchmarks/throughput.py --hidden-sizes 64 64 --batch-size 128 --against rltools
    python benchmarks/throughput.py --preset default --against --release-source ../release/src

The peers run reference TD3 in float32 with td3's hidden sizes and batch size: one update of two
critics per step, and a policy delay of 2. Contestants take turns, and each ratio is computed
within a round, so that a change in the machine's speed affects both of its terms.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
from pathlib import Path

from tables import print_rates
from timing import measure_rounds
from workers import (
    SOURCE_DIRECTORY,
    Worker,
    add_peers_argument,
    add_release_argument,
    create_td3_environ,
    install_peers,
)

CORE_COUNT = len(os.sched_getaffinity(0))
THREAD_COUNTS = sorted({1, CORE_COUNT})
# Options that change a peer's speed, but not its work. Each peer runs with its fastest.
PEER_OPTIONS = {
    "rltools": [{"thread_count": count} for count in THREAD_COUNTS],
    "sbx": [{"block_size": 32}, {"block_size": 128}],
    "sb3": [{"block_size": 32, "thread_count": count} for count in THREAD_COUNTS],
}
OPTIONS_CACHE = Path("runs/peer_options.json")
PREDICT_SECONDS = 0.3


def start_contestant(library, env, settings, **worker_options):
    job = {"library": library, "env": env, "settings": settings}
    return Worker("throughput_worker.py", job, **worker_options)


def find_fastest_options(library, env, sizes, python, seconds):
    """Return the fastest of PEER_OPTIONS[library] for this workload, measuring it only once."""
    cache = json.loads(OPTIONS_CACHE.read_text()) if OPTIONS_CACHE.exists() else {}
    key, candidates = f"{library}, {env}, {sizes}, {CORE_COUNT} cores", PEER_OPTIONS[library]
    if key not in cache:
        with contextlib.ExitStack() as stack:
            workers = [
                stack.enter_context(start_contestant(library, env, sizes | options, python=python))
                for options in candidates
            ]
            rates = measure_rounds(
                workers, lambda worker: worker.send_request(["learn", seconds]), 3
            )
        medians = [statistics.median(values) for values in rates.values()]
        for options, median in zip(candidates, medians, strict=True):
            print(f"{library} with {options}: {median:,.0f} steps/s", flush=True)
        cache[key] = candidates[medians.index(max(medians))]
        OPTIONS_CACHE.parent.mkdir(exist_ok=True)
        OPTIONS_CACHE.write_text(json.dumps(cache, indent=2))
    return cache[key]


def start_contestants(arguments):
    """Yield (name, worker) for each variant of td3, and then for each peer."""
    env, sources = arguments.env, {"td3": SOURCE_DIRECTORY, "release": arguments.release_source}
    sizes = {"hidden_sizes": arguments.hidden_sizes, "batch_size": arguments.batch_size}
    settings = {name: value for name, value in sizes.items() if value} | arguments.settings
    infos = []
    for name, backend, precision in itertools.product(
        filter(sources.get, sources), arguments.backend, arguments.precision
    ):
        variant = settings | {"preset": arguments.preset, "precision": precision}
        variant["policy_checkpoints"] = False  # td7 would defer its updates beyond a turn
        environ = create_td3_environ(sources[name], backend)
        worker = start_contestant("td3", env, variant, environ=environ)
        infos.append(worker.info)
        yield f"{name} ({backend}, {precision})", worker
    sizes = {name: infos[0][name] for name in sizes}
    for library in arguments.against:
        if library == "rltools" and len(set(sizes["hidden_sizes"])) > 1:
            print(f"Skipping rltools, which needs equal hidden sizes; got {sizes['hidden_sizes']}.")
            continue
        python = install_peers(arguments.peers)
        options = arguments.peer_options.get(library) or find_fastest_options(
            library, env, sizes, python, arguments.seconds / 2
        )
        yield library, start_contestant(library, env, sizes | options, python=python)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--env", default="HalfCheetah-v5")
    add("--preset", default="td3")
    add("--hidden-sizes", type=int, nargs="+", help="default: the preset's")
    add("--batch-size", type=int, help="default: the preset's")
    add("--settings", type=json.loads, default={}, help="further settings of td3, as JSON")
    add("--backend", nargs="+", choices=["tensorflow", "jax"], default=["tensorflow"])
    add("--precision", nargs="+", choices=["float32", "mixed"], default=["float32"])
    add("--against", nargs="*", choices=list(PEER_OPTIONS), default=list(PEER_OPTIONS))
    add(
        "--peer-options",
        type=json.loads,
        default={},
        help=f'such as {{"sbx": {{"block_size": 32}}}}; default: the fastest, from {OPTIONS_CACHE}',
    )
    add("--seconds", type=float, default=3, help="duration of each turn")
    add("--rounds", type=int, default=7)
    add_peers_argument(parser)
    add_release_argument(parser)
    return parser.parse_args()


def main():
    arguments, workers = parse_arguments(), {}
    with contextlib.ExitStack() as stack:
        for name, worker in start_contestants(arguments):
            workers[name] = stack.enter_context(worker)
            print(f"{name}: {worker.job['settings'] | worker.info}", flush=True)

        def compare_rates(request, unit):
            rates = measure_rounds(
                workers, lambda name: workers[name].send_request(request), arguments.rounds
            )
            print_rates(rates, unit)

        compare_rates(["learn", arguments.seconds], "Steps/s")
        compare_rates(["predict", PREDICT_SECONDS], "`predict` calls/s")


if __name__ == "__main__":
    main()
