"""Train on the benchmark suite, and report the worst seed beside the interquartile mean (IQM).

    python benchmarks/suite.py control classic --seeds 100 101 102 103 104
    python benchmarks/suite.py storage hopper --set n_steps=1 "hidden_sizes=[128, 128]"

Each run has a new process, pinned to its own cores (Linux only). Its seconds include importing td3
and compiling, and exclude evaluation. Results are appended to a JSON Lines file, and runs that
the file already holds are skipped: use another file after changing the library.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from control_tasks import TASK_GROUPS, TASKS
from tables import print_table

EVAL_SEED_START = 1_000_000
EVALUATION_COUNT = 20  # per run
BASELINE_TOLERANCE = 0.1  # a score is the baseline's return less this fraction of its magnitude


def compute_mean_return(task, create_controller):
    """Evaluate on fixed episodes, with a new controller from `create_controller()` for each."""
    total_reward = 0.0
    with task.create_env() as env:
        for episode in range(task.eval_episodes):
            controller = create_controller()
            observation, _ = env.reset(seed=EVAL_SEED_START + episode)
            for _ in range(task.eval_max_steps):
                observation, reward, terminated, truncated, _ = env.step(controller(observation))
                total_reward += float(reward)
                if terminated or truncated:
                    break
    return total_reward / task.eval_episodes


class AgentController:
    """An agent's policy for one episode, with the state that `predict` carries between steps."""

    def __init__(self, agent):
        self.agent, self.state = agent, None

    def __call__(self, observation):
        action, self.state = self.agent.predict(observation, self.state)
        return action


def train_agent(job):
    """Return the job with its task's score and its learning curve of [steps, seconds, return]."""
    task = TASKS[job["task"]]
    baseline = compute_mean_return(task, task.create_baseline) if task.create_baseline else None
    score = baseline - BASELINE_TOLERANCE * abs(baseline) if task.score is None else task.score

    start_time = time.perf_counter()
    from td3 import TD3

    settings = {"eval_episodes": 0} | task.settings | job["settings"]
    agent = TD3(task.create_env, job["preset"], job["seed"], **settings)
    curve, seconds = [], 0.0
    for index in range(1, EVALUATION_COUNT + 1):
        agent.learn(math.ceil(job["steps"] * index / EVALUATION_COUNT) - agent.steps)
        seconds += time.perf_counter() - start_time
        mean_return = compute_mean_return(task, lambda: AgentController(agent))
        curve.append([agent.steps, round(seconds, 2), mean_return])
        if job["stop_at_score"] and mean_return >= score:
            break
        start_time = time.perf_counter()
    agent.close()
    return {"job": job, "baseline": baseline, "score": score, "curve": curve}


def run_pinned_job(job, free_core_sets):
    cores = free_core_sets.get()
    try:
        os.sched_setaffinity(0, cores)
        return train_agent(job)
    finally:
        free_core_sets.put(cores)


def run_jobs(jobs, cores_per_run, output_path):
    """Append each job's result to `output_path` as it finishes, and print each failure."""
    cores = sorted(os.sched_getaffinity(0))
    core_sets = list(itertools.batched(cores, cores_per_run))[: len(cores) // cores_per_run]
    with (
        multiprocessing.Manager() as manager,
        ProcessPoolExecutor(len(core_sets), max_tasks_per_child=1) as executor,
    ):
        free_core_sets = manager.Queue()
        for core_set in core_sets:
            free_core_sets.put(core_set)
        futures = {executor.submit(run_pinned_job, job, free_core_sets): job for job in jobs}
        try:
            for future in as_completed(futures):
                label = "{task}, seed {seed}".format(**futures[future])
                if error := future.exception():
                    print(f"{label} failed: {error!r}", file=sys.stderr)
                    continue
                with output_path.open("a") as file:
                    print(json.dumps(future.result()), file=file)
                print(f"{label}: {future.result()['curve'][-1][2]:,.1f}", file=sys.stderr)
        finally:
            executor.shutdown(cancel_futures=True)


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def create_job(
    task_name, seed, settings, steps=None, preset="default", stop_at_score=False, cores=1
):
    return {
        "task": task_name,
        "seed": seed,
        "preset": preset,
        "settings": settings,
        "steps": steps or TASKS[task_name].steps,
        "stop_at_score": stop_at_score,
        "cores": cores,
        "backend": os.environ.get("KERAS_BACKEND", "tensorflow"),
    }


def run_missing_jobs(jobs, output_path):
    """Run the jobs that `output_path` does not hold, and return the successful results in order."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.touch()
    finished_jobs = [result["job"] for result in read_results(output_path)]
    pending_jobs = [job for job in jobs if job not in finished_jobs]
    run_jobs(pending_jobs, jobs[0]["cores"], output_path)
    results = read_results(output_path)
    matches = (next((result for result in results if result["job"] == job), None) for job in jobs)
    return [result for result in matches if result]


def exit_if_runs_failed(jobs, results):
    if failure_count := len(jobs) - len(results):
        sys.exit(f"{failure_count} of {len(jobs)} runs failed. The same command retries only them.")


def compute_iqm(values):
    trim_count = len(values) // 4
    return statistics.fmean(sorted(values)[trim_count : len(values) - trim_count])


def find_score_crossing(result):
    """Steps and seconds at the first evaluation that reaches the score, or infinity for both."""
    crossings = (point[:2] for point in result["curve"] if point[2] >= result["score"])
    return next(crossings, (math.inf, math.inf))


def format_number(value):
    if value is None:
        return ""
    return "never" if value == math.inf else f"{value:,.{0 if abs(value) >= 100 else 1}f}"


def summarize_task(results):
    """One table row, as a dict from column name to text."""
    final_returns = [result["curve"][-1][2] for result in results]
    best_returns = [max(point[2] for point in result["curve"]) for result in results]
    drops = [
        (best - final) / abs(best) for best, final in zip(best_returns, final_returns, strict=True)
    ]
    steps, seconds = zip(*map(find_score_crossing, results), strict=True)
    return {
        "Task": results[0]["job"]["task"],
        "Baseline": format_number(results[0]["baseline"]),
        "Score": format_number(results[0]["score"]),
        "Final IQM": format_number(compute_iqm(final_returns)),
        "Worst seed": format_number(min(final_returns)),
        "Best IQM": format_number(compute_iqm(best_returns)),
        "Largest drop from best": f"{max(drops):.0%}",
        "Seeds at score": f"{sum(map(math.isfinite, steps))}/{len(results)}",
        "Median steps": format_number(statistics.median(steps)),
        "Median seconds": format_number(statistics.median(seconds)),
        "Final returns": "; ".join(map(format_number, final_returns)),
    }


def print_summary(results):
    results = sorted(results, key=lambda result: (result["job"]["task"], result["job"]["seed"]))
    groups = itertools.groupby(results, lambda result: result["job"]["task"])
    rows = [summarize_task(list(group)) for _, group in groups]
    print_table(list(rows[0]), [row.values() for row in rows])


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("tasks", nargs="+", choices=[*TASK_GROUPS, *TASKS], metavar="TASK", help="%(choices)s")
    add("--seeds", nargs="+", type=int, default=range(100, 105), help="default: 100 to 104")
    add("--preset", default="default")
    add("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings, with TOML values")
    add("--steps", type=int, help="training steps, instead of each task's own")
    add("--stop-at-score", action="store_true", help="end each run when it reaches the score")
    add("--cores-per-run", type=int, default=1)
    add("--output", type=Path, default=Path("runs/suite.jsonl"))
    arguments = parser.parse_args()
    try:
        arguments.settings = tomllib.loads("\n".join(arguments.set))
    except tomllib.TOMLDecodeError as error:
        parser.error(f"--set {arguments.set} is not TOML ({error}). Put strings in quotes.")
    if arguments.steps is not None and arguments.steps < EVALUATION_COUNT:
        parser.error(f"--steps must be at least {EVALUATION_COUNT}, got {arguments.steps}.")
    core_count = len(os.sched_getaffinity(0))
    if not 1 <= arguments.cores_per_run <= core_count:
        parser.error(f"--cores-per-run must be 1 to {core_count}, got {arguments.cores_per_run}.")
    return arguments


def main():
    arguments = parse_arguments()
    task_names = [name for group in arguments.tasks for name in TASK_GROUPS.get(group, [group])]
    options = arguments.steps, arguments.preset, arguments.stop_at_score, arguments.cores_per_run
    jobs = [
        create_job(name, seed, arguments.settings, *options)
        for seed in dict.fromkeys(arguments.seeds)
        for name in dict.fromkeys(task_names)
    ]
    if results := run_missing_jobs(jobs, arguments.output):
        print_summary(results)
    exit_if_runs_failed(jobs, results)


if __name__ == "__main__":
    main()
