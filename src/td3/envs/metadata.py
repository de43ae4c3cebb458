"""What a saved run records about its environment, and when that record is trusted.

The metadata is {"name": ..., "kwargs": ...}, or None if a name and JSON cannot recreate it. With
a validation environment, it also has that one's metadata under "eval".
"""

import inspect
import json
import sysconfig
from pathlib import Path, PurePath
from typing import Any

import gymnasium

from td3.config.validation import convert_to_builtin
from td3.envs.factory import EnvFactory
from td3.envs.loading import JAX_SUITE_PREFIXES, load_from_file, parse_file_reference
from td3.envs.wrappers import is_vector_env
from td3.errors import EnvError
from td3.types import StateDict

CONTAINER_FILES = ("run.json", "group.json", "study.db")


def get_env_metadata(factory: EnvFactory) -> StateDict | None:
    metadata = describe_env(factory)
    if metadata and factory.eval_factory:
        metadata["eval"] = describe_env(factory.eval_factory)
    return metadata


def describe_env(factory: EnvFactory) -> StateDict | None:
    name, kwargs = factory.env, factory.kwargs
    if factory.is_instance:
        spec = getattr(factory.env, "spec", None)
        if is_vector_env(factory.env) or not spec or getattr(spec, "additional_wrappers", True):
            return None
        name, kwargs = spec.id, dict(spec.kwargs)
        kwargs.pop("render_mode", None)
        if spec.max_episode_steps != gymnasium.registry.get(name, spec).max_episode_steps:
            kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    elif not isinstance(name, str):
        namespace = getattr(inspect.getmodule(name), "__dict__", {})
        file, attribute = namespace.get("__file__"), getattr(name, "__name__", "")
        if not file or namespace.get(attribute) is not name or namespace["__name__"] == "__main__":
            return None  # it has no importable name, or importing it would run the script again
        name = f"{file}:{attribute}"
    directory = factory.working_directory
    if (reference := parse_file_reference(name)) and reference[0].is_relative_to(directory):
        name = f"{reference[0].relative_to(directory).as_posix()}:{reference[1]}"
    try:
        return {"name": name, "kwargs": json.loads(json.dumps(kwargs, default=convert_to_builtin))}
    except (TypeError, ValueError):  # kwargs contains an object that JSON cannot represent
        return None


def has_same_name(first: StateDict | None, second: StateDict | None) -> bool:
    """Compare without directories, because a relative path depends on the working directory."""
    return bool(first and second and PurePath(first["name"]).name == PurePath(second["name"]).name)


def is_same_env(first: StateDict | None, second: StateDict | None) -> bool:
    return bool(
        first and second and has_same_name(first, second) and first["kwargs"] == second["kwargs"]
    )


def resolve_env_override(
    metadata: StateDict | None, env: Any, kwargs: dict[str, Any] | None
) -> EnvFactory:
    """Return the factory for an `env` that the user names. The recorded name keeps its kwargs."""
    factory = EnvFactory.from_env(env, kwargs)
    can_inherit = kwargs is None and not factory.is_instance and factory is not env
    if can_inherit and metadata and has_same_name(metadata, get_env_metadata(factory)):
        return EnvFactory(env, metadata["kwargs"])
    return factory


def load_trusted_env_factory(metadata: StateDict | None, run: Path) -> EnvFactory:
    """Return the recorded environment if it is the user's own. A run may come from anyone."""
    if not metadata:
        raise EnvError("The run does not record how to create its environment. Name it with --env.")
    name, kwargs = str(metadata["name"]), dict(metadata["kwargs"])
    if reason := get_rejection_reason(name, run):
        raise EnvError(
            f"The run names the environment {name!r}, which {reason}. If you trust it, "
            "name it with --env."
        )
    return EnvFactory(name, kwargs)


def select_eval_metadata(metadata: StateDict | None, env: Any) -> StateDict | None:
    """Return the validation environment's metadata, unless there is none or `env` is another."""
    if not metadata or "eval" not in metadata:
        return metadata
    recorded: StateDict | None = metadata["eval"]
    is_selected = env is None or has_same_name(recorded, describe_env(EnvFactory.from_env(env)))
    return recorded if is_selected else metadata


def restore_eval_env(
    factory: EnvFactory, metadata: StateDict | None, run: Path | None
) -> EnvFactory:
    """Give `factory` the validation environment that a run recorded, unless it has one.

    Args:
        factory: The training environment that the run resumes with.
        metadata: The run's environment metadata.
        run: The run's directory, if files that it names may be imported under the usual trust rule.

    Raises:
        EnvError: The recorded validation environment is unknown or is not trusted.
    """
    if factory.eval_factory or not metadata or "eval" not in metadata:
        return factory
    recorded = metadata["eval"]
    if recorded and not factory.is_instance and has_same_name(recorded, describe_env(factory)):
        factory.eval_factory = type(factory)(factory.env, dict(recorded["kwargs"]))
    elif recorded and (
        is_registered(recorded["name"]) or (run and not get_rejection_reason(recorded["name"], run))
    ):
        factory.eval_factory = EnvFactory(recorded["name"], dict(recorded["kwargs"]))
    else:
        raise EnvError(
            f"The run selects its best policy on a validation environment, recorded as {recorded}. "
            "Name it with eval_env or --eval-env."
        )
    return factory


def get_rejection_reason(name: str, run: Path) -> str | None:
    """Return why the environment `name` from a saved run must not be imported, or None."""
    reference = parse_file_reference(name)
    if not reference:
        return None if is_registered(name) else "is not registered with Gymnasium"
    path, attribute = reference[0].resolve(), reference[1]
    if not path.is_relative_to(Path.cwd().resolve()) or not path.is_file():
        return "is not a file under the current directory"
    for directory in path.parents:  # whoever sent a run, group or study also wrote the files in it
        if directory == run.resolve() or any((directory / f).exists() for f in CONTAINER_FILES):
            return f"is inside the run, group or study {directory}"
    if is_installed(path):
        return "belongs to an installed package"
    # The recorded kwargs are passed to this object, so it must not be an imported os.system.
    target = load_from_file(path, attribute)
    is_env = issubclass(target if inspect.isclass(target) else type(target), gymnasium.Env)
    if not is_env and getattr(inspect.getmodule(target), "__file__", None) != str(path):
        return "is neither an environment class nor defined in that file"
    return None


def is_registered(name: str) -> bool:
    is_suite_task = name.startswith(JAX_SUITE_PREFIXES) and name.partition(":")[2].isidentifier()
    return is_suite_task or name in gymnasium.registry


def is_installed(path: Path) -> bool:
    libraries = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "scripts")]
    is_in_packages = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_in_packages or any(map(path.is_relative_to, libraries))
