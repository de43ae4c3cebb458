"""The argument parser of the td3 command."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import td3
from td3.cli.flags import add_setting_flags, parse_json_object, parse_number, parse_seeds
from td3.config.presets import PRESETS
from td3.config.sb3_names import format_unknown_parameter
from td3.errors import SettingError

Parser = argparse.ArgumentParser


def add_env_arguments(parser: Parser, name: str = "env", nargs: str | None = None) -> None:
    forms = "a Gymnasium id, module:id, or file.py:Name"
    suffix = ", instead of the recorded one" if name == "--env" else ""
    parser.add_argument(name, metavar="ENV", nargs=nargs, help=forms + suffix)
    parser.add_argument(
        "--env-kwargs", type=parse_json_object, metavar="JSON", help="keyword arguments of ENV"
    )


def add_eval_env_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--eval-env",
        metavar="ENV",
        help="the validation environment, which selects the best policy",
    )
    add("--eval-env-kwargs", type=parse_json_object, metavar="JSON", help="its keyword arguments")


def add_last_argument(parser: Parser) -> None:
    parser.add_argument("--last", action="store_true", help="use the latest policy, not the best")


def add_ray_argument(parser: Parser) -> None:
    parser.add_argument("--ray", metavar="ADDRESS", help="run on the Ray cluster at HOST:PORT")


def add_preset_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--preset",
        metavar="NAME",
        help=f"one of {', '.join(PRESETS)} (default: default or offline)",
    )
    add("--config", type=Path, metavar="FILE.toml", help="a settings file; flags take precedence")
    parser.epilog = "`td3 presets NAME` prints the values of the settings in a preset."


def add_dataset_arguments(parser: Parser, with_bounds: bool = True) -> None:
    add = parser.add_argument_group("offline RL").add_argument
    add("--dataset", metavar="DATASET", help="a CSV, XLSX, Parquet or NPZ file, or a Minari id")
    add("--obs-columns", nargs="+", metavar="NAME", help="default: obs*, observation*, state*")
    add("--action-columns", nargs="+", metavar="NAME", help="default: act*, action*")
    for role in ("reward", "episode", "terminated", "truncated"):
        add(f"--{role}-column", metavar="NAME", help=f"default: {role}")
    add("--time-column", nargs="+", metavar="NAME", help='default: time; "" keeps the file order')
    add("--reward-function", metavar="FILE.py:NAME", help="computes rewards that are not logged")
    for bound in ("low", "high") if with_bounds else ():
        add(f"--action-{bound}", type=float, nargs="+", metavar="X", help="default: from the data")


def add_train_arguments(parser: Parser) -> None:
    parser.usage, add = "td3 train [ENV] [--dataset DATASET] [options]", parser.add_argument
    add_env_arguments(parser, nargs="?")
    add_eval_env_arguments(parser)
    add(
        "--steps",
        type=parse_number,
        metavar="N",
        help="default: 10,000 after --learning-starts, or more if environments share updates",
    )
    add("--target-return", type=float, metavar="R", help="stop at this evaluation return")
    add("--max-minutes", type=float, metavar="M", help="stop after M minutes")
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--seed", type=parse_number, metavar="S", help="default: 0")
    add_exclusive("--seeds", type=parse_seeds, metavar="0-4", help="train a group in parallel")
    add("--out", type=Path, metavar="RUN", help="a new directory (default: under runs/)")
    add_preset_arguments(parser)
    add_ray_argument(parser)
    add_setting_flags(parser)
    add_dataset_arguments(parser)


def add_resume_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    add_eval_env_arguments(parser)
    add(
        "--steps",
        type=parse_number,
        metavar="N",
        help="N more steps (default: up to the original limit)",
    )
    add_env_arguments(parser, "--env")
    add_ray_argument(parser)


def add_evaluate_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN")
    add("--episodes", type=parse_number, default=10, metavar="N", help="default: 10")
    add("--baseline", metavar="FILE.py:NAME", help="your own controller, on the same episodes")
    add("--video", type=Path, metavar="FILE", help="write an episode as .gif or .mp4")
    add("--json", action="store_true", help="print JSON, for scripts")
    add_last_argument(parser)
    add_env_arguments(parser, "--env")
    add_dataset_arguments(parser, with_bounds=False)


def add_export_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    add("--format", metavar="onnx|litert|savedmodel|c", help="default: by the suffix of --out")
    add("--out", type=Path, required=True, metavar="PATH")
    add(
        "--fallback-action",
        type=float,
        nargs="+",
        metavar="X",
        help="the action for an invalid input",
    )
    add_last_argument(parser)


def add_report_arguments(parser: Parser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--out", type=Path, default="report.html", help="default: report.html")
    parser.add_argument(
        "--baseline", metavar="FILE.py:NAME", help="your own controller, to compare"
    )
    add_env_arguments(parser, "--env")


def add_tune_arguments(parser: Parser) -> None:
    parser.usage, add = "td3 tune [ENV] [--dataset DATASET] [options]", parser.add_argument
    add_env_arguments(parser, nargs="?")
    add_eval_env_arguments(parser)
    add("--trials", type=parse_number, default=20, metavar="N", help="default: 20")
    add("--steps", type=parse_number, metavar="N", help="steps per run (default: as for train)")
    add("--space", type=Path, metavar="FILE.toml", help="a custom search space")
    add("--seeds-per-trial", type=parse_number, default=2, metavar="N", help="default: 2")
    add("--confirm-seeds", type=parse_number, default=5, metavar="N", help="default: 5")
    add("--out", type=Path, metavar="STUDY", help="a new directory, or a study to resume")
    add_preset_arguments(parser)
    add_ray_argument(parser)
    add_setting_flags(parser)
    add_dataset_arguments(parser)


def add_presets_arguments(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME")


class Command(NamedTuple):
    """A subcommand. `handler` is "module:function", with the module in `td3.cli.commands`."""

    add_arguments: Callable[[Parser], None]
    handler: str
    summary: str


COMMANDS = {
    "train": Command(add_train_arguments, "train:train", "Train a policy, and save it as a run."),
    "resume": Command(
        add_resume_arguments, "resume:resume", "Resume a run or a group from its last checkpoint."
    ),
    "eval": Command(
        add_evaluate_arguments, "evaluate:evaluate", "Evaluate runs or groups on held-out episodes."
    ),
    "check": Command(
        add_env_arguments, "check:check", "Check an environment for errors, and suggest settings."
    ),
    "export": Command(
        add_export_arguments, "export:export", "Export a policy to a file that runs without td3."
    ),
    "report": Command(
        add_report_arguments, "report:report", "Write an HTML report on runs or groups."
    ),
    "tune": Command(
        add_tune_arguments, "tune:tune", "Search for better settings, and test the best trial."
    ),
    "presets": Command(
        add_presets_arguments, "presets:presets", "List the presets, or print one as TOML."
    ),
}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the command line. --batch_size is accepted as --batch-size.

    Args:
        argv: The arguments, without the program's name.

    Returns:
        The subcommand's arguments, with its name in `command` and its function in `handler`.

    Raises:
        SettingError: If an option is unknown, or there is an extra argument.
        SystemExit: From argparse, for --help, --version or another usage error.
    """
    parser = Parser(prog="td3", description="Train continuous controllers with TD3.")
    parser.add_argument("--version", action="version", version=f"td3 {td3.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_arguments, handler, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        subparser.set_defaults(handler=handler)
        add_arguments(subparser)

    argv = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), token) for token in argv]
    arguments, unparsed = parser.parse_known_args(argv)
    if flag := next((token for token in unparsed if token.startswith("--")), None):
        known_flags = re.findall(r"--[\w-]+", subparsers.choices[arguments.command].format_help())
        raise SettingError(format_unknown_parameter("option", flag.partition("=")[0], known_flags))
    if unparsed:
        raise SettingError(
            f"Unexpected argument {unparsed[0]!r}. See td3 {arguments.command} --help."
        )
    return arguments
