"""Offline RL against the behavior policy and behavior cloning, and then with the environment.

    python benchmarks/offline_learning.py reactor-dither hopper-mixed
    python benchmarks/offline_learning.py reactor-dither --online 0 1000 2000 4000

All policies are evaluated on the same 20 episodes. A cell has one mean return for each seed.
"""

import argparse
import json
import tempfile

import offline_datasets as datasets
from control_tasks import TASKS
from tables import print_row, print_table

import td3

UPDATE_COUNT = 10_000  # as for td3 train
CLONING_SETTINGS = {"cloning": 1e6, "validation_fraction": 0}  # the Q term is then negligible


def measure_agent(agent, name):
    controller = datasets.create_controller(agent)
    return datasets.measure_return(datasets.DATASETS[name].task_name, lambda _: controller)


def format_returns(returns):
    return "; ".join(f"{value:,.0f}" for value in returns)


def train_offline(name, seed, settings):
    """Return the mean returns of the selected policy and of the latest."""
    agent = td3.TD3(dataset=datasets.load_dataset(name), seed=seed, **settings)
    with tempfile.TemporaryDirectory() as directory:
        agent.learn(UPDATE_COUNT, out=directory)
        latest_return, best = measure_agent(agent, name), agent.state.best_policy
        if not best or best.step == agent.steps:
            return latest_return, latest_return
        return measure_agent(td3.TD3.load(directory, best=True, replay=False), name), latest_return


def compare_offline(names, seeds, settings):
    print_table(["Dataset", "Logged; without its noise", "Selected policy", "Latest policy"])
    for name in names:
        task_name, create_behavior, noise = datasets.DATASETS[name]
        cells = [[datasets.measure_return(task_name, create_behavior, x) for x in (noise, 0)]]
        cells += zip(*(train_offline(name, seed, settings) for seed in seeds), strict=True)
        print_row([name, *map(format_returns, cells)])


def compare_online(names, seeds, settings, steps):
    print_table(["Dataset", "Start", *(f"{step:,} steps" for step in steps)])
    for name in names:
        create_env = TASKS[datasets.DATASETS[name].task_name].create_env
        for label, dataset in (("the dataset", datasets.load_dataset(name)), ("nothing", None)):
            curves = []
            for seed in seeds:
                agent = td3.TD3(create_env, seed=seed, dataset=dataset, eval_episodes=0, **settings)
                curves.append(
                    [
                        measure_agent(agent.learn(x - agent.state.env_step_count), name)
                        for x in steps
                    ]
                )
            print_row([name, label, *map(format_returns, zip(*curves, strict=True))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("datasets", nargs="+", choices=list(datasets.DATASETS))
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--settings", type=json.loads, default={}, help='as JSON, such as {"preset": "td3bc"}')
    add("--cloning", action="store_true", help="measure behavior cloning instead")
    add("--online", type=int, nargs="+", metavar="STEPS", help="environment steps to evaluate at")
    arguments = parser.parse_args()
    settings = arguments.settings | (CLONING_SETTINGS if arguments.cloning else {})
    if arguments.online:
        compare_online(arguments.datasets, arguments.seeds, settings, arguments.online)
    else:
        compare_offline(arguments.datasets, arguments.seeds, settings)


if __name__ == "__main__":
    main()
