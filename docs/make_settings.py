"""Writes settings.md from the declaration of the settings: python docs/make_settings.py"""

from pathlib import Path

from td3.config import SETTINGS
from td3.config.presets import PRESETS
from td3.config.resolution import resolve_config
from td3.config.toml import format_toml_line
from td3.config.validation import describe_valid_values

INTRODUCTION = """\
# Settings

<!-- Written by make_settings.py. Edit src/td3/config.py or src/td3/presets.py instead. -->

A setting has one name everywhere: `TD3(env, batch_size=64)`, `--batch-size 64`, or
`batch_size = 64` in the file given to `--config`. Flags win over the file, and the file over the
preset. A file is UTF-8 TOML, and may also hold `preset`, `steps`, `seed`, `target_return`,
`max_minutes` and an `[env_kwargs]` table. `td3 presets NAME` prints one to start from.

A half-range is half the distance between an action's two bounds.
"""
GROWTH = """\
## Larger tasks

A task's size is the length of its flat observation, pixels aside, times that of its action.
A setting that you give is never changed, and `agent.config` and `run.json` hold what a run took.
"""


def page():
    configs = {name: resolve_config(name) for name in PRESETS}
    lines = [INTRODUCTION, "| Preset | What it is |", "| --- | --- |"]
    lines += [f"| `{name}` | {preset.summary} |" for name, preset in PRESETS.items()]
    lines += [
        "",
        "| Setting | Meaning | Takes | In `td3` | Where a preset differs |",
        "| --- " * 5 + "|",
    ]
    for name, declared in SETTINGS.items():
        values = {
            preset: format_toml_line(name, getattr(config, name)).partition(" = ")[2]
            for preset, config in configs.items()
        }
        others = ", ".join(
            f"`{key}` {value}" for key, value in values.items() if value != values["td3"]
        )
        cells = [
            f"`{name}`",
            declared.metadata["help"],
            describe_valid_values(declared),
            values["td3"],
            others,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    lines += ["", GROWTH, "| From size | `default` changes to |", "| --- | --- |"]
    for least, changes in PRESETS["default"].size_overrides:
        cell = ", ".join(f"`{format_toml_line(*change)}`" for change in changes.items())
        lines.append(f"| {least} | {cell} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
