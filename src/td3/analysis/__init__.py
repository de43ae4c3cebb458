"""Policy evaluation on held-out episodes, against baselines and across seeds."""

from td3.analysis.evaluation import evaluate

__all__ = ["evaluate"]
