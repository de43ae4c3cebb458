"""The examples in the README and the docs run as written, with fewer steps."""

import re
import runpy
import shlex
import shutil

import pytest
from helpers import ROOT, needs_compilers, start_cli_process, wait_for_stdout

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
HOST_PAGES = [(name, page) for name, page in PAGES.items() if name != "gpu.md"]
SHORT_RUN_FLAGS = ["--steps", 30, "--eval-episodes", 1]
# Appended to each command that has the key as an argument. The last occurrence of a flag applies.
OVERRIDE_FLAGS = {
    "train": SHORT_RUN_FLAGS,
    "resume": SHORT_RUN_FLAGS[:2],
    "--seeds": ["--seeds", 0],
    "--dataset": ["--offline-updates", 0],
    "eval": ["--episodes", 2],
    "tune": [*SHORT_RUN_FLAGS, "--trials", 1, "--seeds-per-trial", 1],
}
# The reader's own files, which some pages refer to.
ENV_SOURCE = """
import gymnasium as gym

class Tank(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (2,)), gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return [1, 2], {}

    def step(self, action):
        return [1, 2], float(action[0]), False, True, {}
"""
DATASET_CSV = "level,temperature,valve,reward\n1,2,0,0\n2,3,1,1\n3,4,0.5,0\n"


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def extract_commands(page):
    lines = "".join(extract_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("td3 ")]


def shorten_command(arguments):
    return [*arguments, *(flag for key in arguments for flag in OVERRIDE_FLAGS.get(key, []))]


def extract_programs(page):
    return [block for block in extract_code_blocks(page, "python") if "import" in block]


def extract_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.M)
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.fixture
def docs_directory(working_directory):
    shutil.copytree(ROOT / "examples", working_directory / "examples")
    (working_directory / "plant.py").write_text(ENV_SOURCE)
    (working_directory / "log.csv").write_text(DATASET_CSV)
    return working_directory


@needs_compilers
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, page in HOST_PAGES if extract_commands(page)])
@pytest.mark.usefixtures("use_small_study")
def test_documented_commands_succeed(name, docs_directory, run_cli):
    commands = extract_commands(PAGES[name])
    if commands[0][0] in (
        "eval",
        "export",
        "resume",
    ):  # the page uses the run that the README trains
        run_cli("train", "examples/reactor.py:Reactor", "--out", "runs/reactor", *SHORT_RUN_FLAGS)
    for arguments in commands:
        exit_status, _, stderr = run_cli(*shorten_command(arguments))
        assert exit_status == 0, (arguments, stderr)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", extract_commands(PAGES["gpu.md"]), ids=" ".join)
def test_documented_jax_commands_select_their_backend(arguments, working_directory, monkeypatch):
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    words = [word.replace("CheetahRun", "CartpoleBalance") for word in arguments]  # compiles sooner
    command = [*shorten_command(words), "--n-envs", 2, "--batch-size", 8, "--eval-episodes", 0]
    assert "Saved" in wait_for_stdout(start_cli_process(*command))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if extract_programs(page)])
def test_documented_programs_succeed(name, docs_directory):
    for program in extract_programs(PAGES[name]):
        exec(re.sub(r"learn\([\d_]+", "learn(30", program), {})


@pytest.mark.parametrize("name", ["settings", pytest.param("api", marks=pytest.mark.slow)])
def test_generated_page_is_up_to_date(name):
    format_page = runpy.run_path(str(ROOT / f"docs/make_{name}.py"))["format_page"]
    assert PAGES[f"{name}.md"].read_text("utf-8") == format_page(), f"Run docs/make_{name}.py."


@pytest.mark.parametrize("name", PAGES)
def test_relative_links_resolve(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in extract_anchors(target), (path, anchor)
