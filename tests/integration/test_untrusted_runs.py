"""Opening a run from someone else executes no code that they supplied."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import FORMAT_1_FIXTURES, edit_run_metadata

from td3 import TD3
from td3.errors import RunError

MARKER_SOURCE = "import os; os.mkdir('executed')"


def test_pickle_in_checkpoint_is_not_loaded(untrained_run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with (
        zipfile.ZipFile(untrained_run / "checkpoint.npz", "w") as archive,
        archive.open("state.npy", "w") as entry,
    ):
        np.save(entry, np.array([Payload()]))
    with pytest.raises(RunError, match="corrupt"):
        TD3.load(untrained_run)
    assert not (tmp_path / "executed").exists()


def assert_recorded_env_is_rejected(run, run_cli):
    for command in ("eval", "resume"):
        exit_status, _, stderr = run_cli(command, run)
        assert exit_status == 1 and "If you trust it, name it with --env" in stderr
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "name",
    [
        "run/payload.py:Env",
        "link.py:Env",
        "payload:Env-v0",
        "../payload.py:Env",
        "venv/site-packages/payload.py:Env",
        "own.py:mkdir",
    ],
)
def test_recorded_env_name_cannot_execute_code(name, untrained_run, tmp_path, monkeypatch, run_cli):
    project = tmp_path / "project"
    run = shutil.copytree(untrained_run, project / "run")
    (project / "venv/site-packages").mkdir(parents=True)
    for directory in (run, tmp_path, project, project / "venv/site-packages"):
        (directory / "payload.py").write_text(MARKER_SOURCE)
    (project / "link.py").symlink_to(run / "payload.py")
    (project / "own.py").write_text("from os import mkdir")
    edit_run_metadata(run, env={"name": name, "kwargs": {"path": "executed"}})
    monkeypatch.chdir(project)
    assert_recorded_env_is_rejected("run", run_cli)
    assert run_cli("resume", "run", "--env", "Pendulum-v1", "--steps", 1)[0] == 0


@pytest.mark.parametrize("container", ["group", "study"])
@pytest.mark.parametrize("file", ["sent/payload.py", "sent/source/payload.py"])
def test_file_in_received_group_or_study_is_not_imported(
    container, file, untrained_run, working_directory, run_cli
):
    shutil.copytree(FORMAT_1_FIXTURES / container, "sent")
    run = shutil.copytree(untrained_run, Path("sent/seed-9"))
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(MARKER_SOURCE)
    edit_run_metadata(run, env={"name": f"{file}:Env", "kwargs": {}})
    assert_recorded_env_is_rejected(run, run_cli)
