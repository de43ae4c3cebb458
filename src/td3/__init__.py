"""TD3 for Keras 3 and Gymnasium. Public names are imported lazily, to keep `td3 --help` fast."""

import importlib
from typing import TYPE_CHECKING, Any

from td3.errors import TD3Error

if TYPE_CHECKING:
    from td3.agent import TD3
    from td3.analysis import evaluate
    from td3.analysis.offline import evaluate_offline
    from td3.datasets import read_log
    from td3.envs.checker import check_env
    from td3.experiments.cluster.simulators import on_cluster as on_cluster
    from td3.experiments.seeds import resume_seeds, train_seeds
    from td3.experiments.tuning import tune
    from td3.report import write_report

__version__ = "0.1.0"
# on_cluster is omitted, because `import *` must work without Ray.
__all__ = [
    "TD3",
    "TD3Error",
    "check_env",
    "evaluate",
    "evaluate_offline",
    "read_log",
    "resume_seeds",
    "train_seeds",
    "tune",
    "write_report",
]

_LAZY_IMPORTS = {
    "TD3": "td3.agent",
    "evaluate": "td3.analysis",
    "evaluate_offline": "td3.analysis.offline",
    "read_log": "td3.datasets",
    "check_env": "td3.envs.checker",
    "write_report": "td3.report",
    "train_seeds": "td3.experiments.seeds",
    "resume_seeds": "td3.experiments.seeds",
    "tune": "td3.experiments.tuning",
    "on_cluster": "td3.experiments.cluster.simulators",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'td3' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_IMPORTS[name]), name)
