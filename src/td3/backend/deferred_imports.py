"""Postpones the import of optional packages until their first use.

TensorFlow and Keras import JAX, SciPy and Matplotlib if they are installed, for features that
training does not use. That is a third of their import time.
"""

import contextlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class DeferredObject(ModuleType):
    """Represents the module or attribute `__name__`, and imports it when it is used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # introspection, such as a scan of sys.modules, is not a use
            raise AttributeError(name)
        if any(isinstance(finder, DeferringFinder) for finder in sys.meta_path):
            return DeferredObject(f"{self.__name__}.{name}")
        return getattr(pkgutil.resolve_name(self.__name__), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.__name__)(*args, **kwargs)


class DeferringFinder:
    def __init__(self, packages: Sequence[str]) -> None:
        self.packages = packages

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        loader: Any = self
        is_deferred = name.partition(".")[0] in self.packages
        return ModuleSpec(name, loader, is_package=True) if is_deferred else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return DeferredObject(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A deferred module has no code."""


@contextlib.contextmanager
def defer_imports(packages: Sequence[str]) -> Iterator[None]:
    """Within the block, importing one of the installed `packages` gives a DeferredObject."""
    finder = DeferringFinder(
        [name for name in packages if name not in sys.modules and importlib.util.find_spec(name)]
    )
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name, module in list(sys.modules.items()):
            if type(module) is DeferredObject:
                del sys.modules[name]
