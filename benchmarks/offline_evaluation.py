"""`evaluate_offline` against true returns, for policies of varied quality.

    python benchmarks/offline_evaluation.py reactor-dither storage-dither pendulum-mixed

The policies are snapshots of an online run, and of offline runs on the evaluated dataset. True
returns are measured on the dataset's first episodes.
"""

import argparse
from collections import Counter

import numpy as np
import offline_datasets as datasets
from tables import format_value, print_row, print_table

import td3

EPISODE_SEEDS = range(40)
GAMMA = 0.99
CLONING_WEIGHTS = (0.001, 2.5)
OFFLINE_STEPS = (256, 1024, 6400)
CLEAR_LOSS = 0.05  # of the behavior policy's return


def load_offline_snapshots(name):
    for cloning in CLONING_WEIGHTS:
        paths = {s: datasets.CACHE_DIRECTORY / f"{name}-{cloning}-{s}" for s in OFFLINE_STEPS}
        if not all(path.exists() for path in paths.values()):
            agent = td3.TD3(dataset=datasets.load_dataset(name), cloning=cloning, eval_episodes=0)
            for step, path in paths.items():
                agent.learn(step - agent.steps).save(path)
        yield from (td3.TD3.load(path, replay=False) for path in paths.values())


def compute_rank_correlation(first, second):
    return np.corrcoef(np.argsort(np.argsort([first, second])))[0, 1]


def measure_dataset(name, is_verbose):
    task_name, create_behavior, noise = datasets.DATASETS[name]
    behavior_return = datasets.measure_return(
        task_name, create_behavior, noise, GAMMA, EPISODE_SEEDS
    )
    true_returns, results = [], []
    for agent in [*datasets.load_snapshots(task_name), *load_offline_snapshots(name)]:
        controller = datasets.create_controller(agent)
        true_returns.append(
            datasets.measure_return(task_name, lambda _, c=controller: c, 0, GAMMA, EPISODE_SEEDS)
        )
        results.append(td3.evaluate_offline(agent, datasets.load_dataset(name)))
        if is_verbose:
            values = true_returns[-1], behavior_return, *results[-1][:2], results[-1][3]
            print(*map(format_value, values), results[-1].interval, flush=True)
    differences, verdicts = np.array(true_returns) - behavior_return, [r.verdict for r in results]
    is_clearly_worse = differences < -CLEAR_LOSS * abs(behavior_return)
    is_covered = [
        result.interval[0] <= difference <= result.interval[1]
        for result, difference in zip(results, differences, strict=True)
        if result.interval
    ]
    return [
        name,
        str(len(results)),
        f"{compute_rank_correlation(true_returns, [r.estimated_return for r in results]):.2f}",
        f"{np.sum(is_clearly_worse & np.equal(verdicts, 'better'))} of {is_clearly_worse.sum()}",
        ", ".join(f"{count} {verdict}" for verdict, count in sorted(Counter(verdicts).items())),
        f"{sum(is_covered)} of {len(is_covered)}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", choices=list(datasets.DATASETS))
    parser.add_argument("--verbose", action="store_true", help="print each policy's result")
    arguments = parser.parse_args()
    header = ["Dataset", "Policies", "Rank correlation", "Clearly worse, but called better"]
    print_table([*header, "Verdicts", "Intervals that contain the true difference"])
    for name in arguments.datasets:
        print_row(measure_dataset(name, arguments.verbose))


if __name__ == "__main__":
    main()
