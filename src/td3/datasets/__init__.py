"""Readers that convert tables and Minari datasets to transitions for offline RL."""

from td3.datasets.dataset import OfflineDataset
from td3.datasets.reading import read_log

__all__ = ["OfflineDataset", "read_log"]
