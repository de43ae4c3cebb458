"""Time to a return on a MuJoCo Playground task, against Brax's SAC and PPO.

    python benchmarks/playground.py CartpoleBalance --target 950

td3 has its default preset and --n-envs. Brax has the settings that Playground publishes for the
task, except those in --brax-settings. Times are from process start, so they include compilation.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from functools import partial

from tables import format_value, print_row, print_table
from workers import add_peers_argument, install_peers

EVAL_EPISODES = 5


class TargetReachedError(Exception):
    """Brax's training functions have no other way to stop early."""


def train_td3(arguments, report):
    import td3

    def report_evaluation(agent):
        if agent.metrics and "eval/return" in (record := agent.metrics[-1]):
            report(record["step"], record["eval/return"])

    env = f"mujoco_playground:{arguments.task}"
    agent = td3.TD3(env, seed=arguments.seed, n_envs=arguments.n_envs, eval_episodes=EVAL_EPISODES)
    agent.learn(10**9, report_evaluation)


def train_brax(arguments, report):
    from brax.training.agents.ppo import networks as ppo_networks
    from brax.training.agents.ppo import train as ppo
    from brax.training.agents.sac import networks as sac_networks
    from brax.training.agents.sac import train as sac
    from mujoco_playground import registry, wrapper
    from mujoco_playground.config import dm_control_suite_params as published

    train, create_networks, get_settings = {
        "sac": (sac.train, sac_networks.make_sac_networks, published.brax_sac_config),
        "ppo": (ppo.train, ppo_networks.make_ppo_networks, published.brax_ppo_config),
    }[arguments.worker]
    settings = get_settings(arguments.task).to_dict() | arguments.brax_settings
    settings["network_factory"] = partial(create_networks, **settings.get("network_factory", {}))
    if arguments.worker == "sac":
        del settings["num_resets_per_eval"]  # published, but only PPO accepts it
    # Playground evaluates 10 times in a whole run, which is too coarse for a time to a target.
    settings["num_evals"] = 1 + settings["num_timesteps"] // arguments.brax_eval_every
    train(
        registry.load(arguments.task, config_overrides={"impl": "jax"}),
        wrap_env_fn=wrapper.wrap_for_brax_training,
        seed=arguments.seed,
        num_eval_envs=EVAL_EPISODES,
        deterministic_eval=True,
        progress_fn=lambda step, metrics: report(step, metrics["eval/episode_reward"]),
        **settings,
    )


def run_worker(arguments):
    """Train until the target or the CPU time limit, and print the last evaluation as JSON."""
    result = {}

    def report(step, mean_return):
        if step != result.get("step"):
            result.update(step=int(step), mean_return=float(mean_return), cpu=time.process_time())
            print(arguments.worker, result, file=sys.stderr, flush=True)
        if mean_return >= arguments.target or result["cpu"] > arguments.max_cpu_seconds:
            raise TargetReachedError

    with contextlib.suppress(TargetReachedError):
        (train_td3 if arguments.worker == "td3" else train_brax)(arguments, report)
    print(json.dumps(result))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task")
    parser.add_argument("--target", type=float, default=950)
    parser.add_argument("--algorithms", nargs="+", default=["td3", "sac"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--n-envs", type=int, default=1)
    parser.add_argument("--brax-settings", type=json.loads, default={}, metavar="JSON")
    parser.add_argument("--brax-eval-every", type=int, default=10_000, metavar="STEPS")
    parser.add_argument("--max-cpu-seconds", type=float, default=900)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    add_peers_argument(parser, ".venv-brax")
    arguments = parser.parse_args()
    if arguments.worker:
        run_worker(arguments)
        return
    print_table(["Algorithm", "Seed", "Return", "Steps", "Seconds", "CPU seconds"])
    for seed in arguments.seeds:
        for algorithm in arguments.algorithms:
            python = (
                sys.executable if algorithm == "td3" else install_peers(arguments.peers, "brax.txt")
            )
            command = [python, *sys.argv, "--worker", algorithm, "--seed", str(seed)]
            start_time = time.perf_counter()
            result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
            seconds = time.perf_counter() - start_time
            values = result["mean_return"], result["step"], seconds, result["cpu"]
            print_row([algorithm, str(seed), *map(format_value, values)])


if __name__ == "__main__":
    main()
