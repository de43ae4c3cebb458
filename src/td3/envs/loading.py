"""Creates an environment from its name: a Gymnasium id, `module:id` or `file.py:Name`."""

import contextlib
import importlib.util
import logging
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from td3.config.sb3_names import SB3_POLICY_NAMES
from td3.envs.validation import call_user_code, suggest_fix
from td3.errors import EnvError, import_optional
from td3.utils.formatting import format_unknown_name

logger = logging.getLogger("td3")

JAX_SUITE_PREFIXES = ("mujoco_playground:", "brax:")


def parse_file_reference(name: str) -> tuple[Path, str] | None:
    """Return the path and attribute of `file.py:Name`, or None for any other form."""
    if name.lower().endswith(".py"):
        raise EnvError(f"Name the class or function to use from the file: {name}:Name")
    file, _, attribute = name.rpartition(":")
    return (Path(file).expanduser(), attribute) if file.lower().endswith(".py") else None


def import_file(path: Path) -> ModuleType:
    """Import a user's file with its directory on `sys.path`, so that it can import its siblings."""
    path = path.resolve()
    if not path.is_file():
        raise EnvError(f"There is no file {path}.")
    # The module name is unique, because the file may be called random.py. It depends on the
    # content, so that an edit takes effect in a notebook.
    source = path.read_bytes()
    name = f"{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path) + source):08x}"
    if name not in sys.modules:
        directory = str(path.parent)
        sys.path.insert(0, directory)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:  # cached bytecode would hide an edit that keeps the size, within the same second
            call_user_code(
                f"Importing {path.name}",
                lambda: exec(compile(source, path, "exec", dont_inherit=True), vars(module)),
            )
        except BaseException:
            del sys.modules[name]
            raise
        finally:  # move it last, so that a sibling cannot shadow a library that is imported later
            sys.path.remove(directory)
            if directory not in sys.path:
                sys.path.append(directory)
    return sys.modules[name]


def load_from_file(path: Path, attribute: str) -> Any:
    module = import_file(path)
    if not hasattr(module, attribute):
        public_names = [name for name in vars(module) if not name.startswith("_")] or ["Name"]
        raise EnvError(format_unknown_name(f"name in {path.name}:", attribute, public_names))
    return getattr(module, attribute)


def create_named_env(name: str, kwargs: dict[str, Any]) -> Any:
    if reference := parse_file_reference(name):
        target = load_from_file(*reference)
        return call_user_code(f"Creating {name}", target, **kwargs) if callable(target) else target
    if name.startswith(JAX_SUITE_PREFIXES):
        return create_suite_env(name, kwargs)
    if name in gymnasium.registry:
        prepare_simulator(str(gymnasium.registry[name].entry_point))
    elif ":" in name and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # so that `module:id` finds a module there, as in a script
    try:
        # Gymnasium's checker only warns. The adapters validate every step, and name the field.
        return gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise EnvError(
            f"Unknown environment {name!r}. {error} Name your own as file.py:Name or module:id."
        ) from None
    except (Exception, SystemExit) as error:
        raise EnvError(
            f"Creating {name} raised {type(error).__name__}: {error}{suggest_fix(error)}"
        ) from error


def create_suite_env(name: str, kwargs: dict[str, Any]) -> Any:
    """Create a task of Playground, whose configuration `kwargs` override, or of Brax."""
    kwargs = {key: value for key, value in kwargs.items() if key != "render_mode"}
    (suite, _, task), description = name.partition(":"), f"Creating {name}"
    with contextlib.redirect_stdout(sys.stderr):  # they print notices, and stdout may be JSON
        if suite == "brax":
            create_env = import_optional("brax.envs", extra="playground").create
            # Brax's own physics backends cannot load a model with MuJoCo 4.
            return call_user_code(description, create_env, task, **{"backend": "mjx", **kwargs})
        registry = import_optional(suite, extra="playground").registry
        if task not in registry.ALL_ENVS:
            raise EnvError(format_unknown_name("Playground task", task, registry.ALL_ENVS))
        return call_user_code(description, registry.load, task, None, {"impl": "jax", **kwargs})


def reject_sb3_policy_name(env: Any) -> None:
    if isinstance(env, str) and env in SB3_POLICY_NAMES:
        raise EnvError(
            f"{env!r} is a Stable-Baselines3 policy name. Omit it and call TD3(env): the networks "
            "are chosen from the observation space."
        )


def prepare_simulator(entry_point: str) -> None:
    """For Gymnasium's own tasks, name the extra of a missing simulator, and log its warnings."""
    if entry_point.startswith("gymnasium.envs.box2d"):
        import_optional("Box2D", extra="box2d")
    if entry_point.startswith("gymnasium.envs.phys2d"):
        import_optional("flax", extra="jax")
    if entry_point.startswith("gymnasium.envs.mujoco"):
        mujoco = import_optional("mujoco", extra="mujoco")
        if mujoco.get_mju_user_warning() is None:  # its default handler writes MUJOCO_LOG.TXT
            mujoco.set_mju_user_warning(log_mujoco_warning)


def log_mujoco_warning(text: str) -> None:
    if "deprecated" not in text:  # those concern Gymnasium's model files, which users cannot edit
        logger.warning("MuJoCo: %s", text)
