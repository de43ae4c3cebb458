"""The td3 preset on HalfCheetah-v5, against the authors' learning curves.

Usage: python benchmarks/reproduction.py. An interrupted benchmark resumes.
"""

import json
import statistics
from pathlib import Path

import td3

OUTPUT_DIRECTORY = Path("runs/reproduction")
STEPS, PUBLISHED_RETURN = 300_000, "7,697 ± 727"


def read_final_return(run_directory):
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [record["eval/return"] for record in records if "eval/return" in record][-1]


def main():
    if OUTPUT_DIRECTORY.exists():
        runs = td3.resume_seeds(OUTPUT_DIRECTORY)
    else:
        settings = {"eval_every": 25_000, "eval_episodes": 10}
        runs = td3.train_seeds(
            "HalfCheetah-v5", range(3), OUTPUT_DIRECTORY, STEPS, "td3", **settings
        )
    returns = [round(read_final_return(run)) for run in runs]
    print(f"Returns at {STEPS:,} steps: {returns}, mean {statistics.fmean(returns):,.0f}.")
    print(f"Published: {PUBLISHED_RETURN}.")


if __name__ == "__main__":
    main()
