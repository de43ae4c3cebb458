"""Reports and exports replace only td3's own earlier output."""

import shutil
from pathlib import Path

import onnx
import pytest
from helpers import FORMAT_1_FIXTURES, ROOT, read_directory_files

from td3.backend.initialization import import_framework

pytestmark = pytest.mark.slow

RELEASE_OUTPUTS = ROOT / "tests/fixtures/outputs-0.1.0"
COMMANDS = {".html": "report", ".h": "export", ".onnx": "export", ".tflite": "export"}


@pytest.fixture(autouse=True)
def copy_run(working_directory):
    shutil.copytree(FORMAT_1_FIXTURES / "default", "run")


def write_user_file(path):
    """Write a valid file that td3 did not create, in the format that the suffix selects."""
    if path.suffix == ".onnx":
        model = onnx.load(RELEASE_OUTPUTS / "release.onnx")
        model.producer_name = "pytorch"
        onnx.save(model, path)
    elif path.suffix == ".tflite":
        tf = import_framework("tensorflow")
        module, signature = tf.Module(), [tf.TensorSpec([None, 3], name="observation")]
        module.gain = tf.Variable(2.0)
        function = tf.function(
            lambda x: {"action": tf.minimum(module.gain * x, 2)}, signature, autograph=False
        )
        tf.saved_model.save(module, "user_model", signatures=function)
        path.write_bytes(tf.lite.TFLiteConverter.from_saved_model("user_model").convert())
    elif path.suffix == ".h":
        path.write_text("/* Calls the policy that was exported by keras-td3. */\n")
    else:
        path.write_text("<!doctype html>\n<title>td3: my notes</title>\n")


@pytest.mark.parametrize(("suffix", "command"), COMMANDS.items())
def test_user_file_is_not_replaced_until_removed(suffix, command, run_cli):
    write_user_file(path := Path(f"user{suffix}"))
    original_files = read_directory_files(".")
    status, _, stderr = run_cli(command, "run", "--out", path)
    assert status == 1 and "remove it first" in stderr
    assert read_directory_files(".") == original_files
    path.unlink()
    assert run_cli(command, "run", "--out", path)[0] == 0


@pytest.mark.parametrize(("suffix", "command"), COMMANDS.items())
def test_output_of_release_and_of_current_version_is_replaced(suffix, command, run_cli):
    path = Path(shutil.copy(RELEASE_OUTPUTS / f"release{suffix}", "."))
    for run in ("run", FORMAT_1_FIXTURES / "warm-up"):
        earlier_content = path.read_bytes()
        assert run_cli(command, run, "--out", path)[0] == 0
        assert path.read_bytes() != earlier_content


@pytest.mark.parametrize(
    "command", [["report"], ["export", "--format", "c"], ["export", "--format", "savedmodel"]]
)
def test_files_and_directories_of_run_are_never_replaced(command, run_cli):
    Path("run/.lock").touch()
    Path("run/metrics.jsonl").write_text("")
    Path("run/tensorboard").mkdir()
    original_files = read_directory_files("run")
    for path in [Path("run"), *Path("run").rglob("*")]:
        status, _, stderr = run_cli(*command, "run", "--out", path)
        assert status == 1 and "already exists" in stderr, path
    assert read_directory_files("run") == original_files


def test_empty_file_and_new_file_inside_run_are_written(run_cli):
    Path("empty.h").touch()
    for path in map(Path, ("empty.h", "run/policy.h")):
        assert run_cli("export", "run", "--out", path)[0] == 0
        assert "_act(" in path.read_text()
