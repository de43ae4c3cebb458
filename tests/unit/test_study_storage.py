"""A study's database path, signature and migration."""

import dataclasses
import shutil

import pytest
from helpers import FORMAT_1_FIXTURES

from td3.errors import RunError
from td3.experiments.study import (
    StudyArguments,
    StudySignature,
    load_or_store_signature,
    open_study,
)

ENV_METADATA = {"name": "Pendulum-v1", "kwargs": {}}
REQUESTED = StudyArguments(ENV_METADATA, "default", {"hidden_sizes": (6, 6)}, 200, 1, None)
RESOLVED = dataclasses.replace(
    REQUESTED, settings={"hidden_sizes": (6, 6), "tau": 0.25}, space={"gamma": [0.5]}
)


def open_signature(directory, requested=REQUESTED, resolved=RESOLVED):
    with open_study(directory) as study:
        return load_or_store_signature(study, directory, requested, resolved)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["why?", "5%25", "a#b c", "é%"])
def test_database_is_inside_directory_of_any_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    open_signature(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert b"Pendulum-v1" in (tmp_path / name / "study.db").read_bytes()


def test_same_request_keeps_stored_settings_after_defaults_change(tmp_path):
    open_signature(tmp_path)
    new_defaults = dataclasses.replace(RESOLVED, settings={"tau": 0.75}, space={"n_steps": [1]})
    resolved = open_signature(tmp_path, resolved=new_defaults).resolved
    assert (resolved.settings["tau"], resolved.space) == (0.25, {"gamma": [0.5]})
    assert resolved.settings["layer_norm"] is False  # Not stored. The default preset has True.


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"settings": {}}, r"hidden_sizes was \[6, 6\], now not given"),
        ({"steps": 300}, "steps was 200, now 300"),
        ({"space": {"gamma": [0.9]}}, "space was not given"),
    ],
)
def test_different_request_is_rejected(changes, expected_message, tmp_path):
    open_signature(tmp_path)
    with pytest.raises(RunError, match=expected_message):
        open_signature(tmp_path, dataclasses.replace(REQUESTED, **changes))


def test_format_1_signature_is_migrated_with_its_settings_and_trials(tmp_path):
    directory = shutil.copytree(FORMAT_1_FIXTURES / "study", tmp_path / "study")
    migrated = open_signature(directory)
    assert (migrated.resolved.settings["tau"], migrated.resolved.steps) == (1.0, 200)
    assert open_signature(directory) == migrated
    with open_study(directory) as study:
        assert (study.user_attrs["signature"]["format"], len(study.trials)) == (2, 4)
    with pytest.raises(RunError, match="batch_size was 16, now 8"):
        open_signature(directory, dataclasses.replace(REQUESTED, settings={"batch_size": 8}))


def test_newer_format_is_rejected(tmp_path):
    with open_study(tmp_path) as study:
        study.set_user_attr("signature", {"format": 3})
    with pytest.raises(RunError, match="Upgrade keras-td3"):
        open_signature(tmp_path)


def test_setting_derived_from_sampled_one_is_omitted_unless_fixed():
    resolved = dataclasses.replace(RESOLVED, settings={"xla": True, "tau": 0.25})
    sampled = {"hidden_sizes": [512]}
    assert StudySignature(REQUESTED, resolved).get_trial_overrides(sampled) == sampled | {
        "tau": 0.25
    }
    assert StudySignature(REQUESTED, resolved).get_trial_overrides({"gamma": 0.5})["xla"]
    assert StudySignature(resolved, resolved).get_trial_overrides(sampled)["xla"]
