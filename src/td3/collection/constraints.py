"""Measures how far each step is from the limits in `constraints`."""

from collections.abc import Sequence

import numpy as np

from td3.config.constraints import parse_constraint
from td3.errors import SettingError
from td3.types import Array, StepBatch
from td3.utils.formatting import format_unknown_name


class ConstraintMonitor:
    """A name is a key of `info` if the environment gives it, and otherwise an observation."""

    def __init__(self, texts: Sequence[str], observation_names: Sequence[str]) -> None:
        self.texts, self.observation_names = list(texts), list(observation_names)
        self.constraints = [parse_constraint(text) for text in texts]
        self.signs = np.array([constraint.sign for constraint in self.constraints])
        self.limits = np.array([constraint.limit for constraint in self.constraints])
        names = {name: index for index, name in enumerate(observation_names)}
        for name, index in list(names.items()):  # a member of a Dict with one entry needs no [0]
            if name.endswith("[0]") and f"{name[:-3]}[1]" not in names:
                names.setdefault(name[:-3], index)
        self._observation_indices = [names.get(constraint.name) for constraint in self.constraints]
        self._has_checked_names = False

    def compute_excess(self, step: StepBatch) -> Array:
        """Return [env, constraint] distances: positive beyond a limit, and NaN if absent.

        Raises:
            SettingError: In the first step, a name is neither an observation nor in `info`.
        """
        values = np.empty((len(step.reward), len(self.constraints)))
        for column, (name, *_) in enumerate(self.constraints):
            index = self._observation_indices[column]
            if name in step.info:
                values[:, column] = step.info[name]
            elif index is not None:
                values[:, column] = step.next_observation[:, index]
            elif self._has_checked_names or step.valid_indices is not None:
                values[:, column] = np.nan
            else:
                known_names = [*step.info, *self.observation_names]
                raise SettingError(
                    f"constraints has {self.texts[column]!r}, but that is neither an observation "
                    f"name nor a number in info. {format_unknown_name('name', name, known_names)}"
                )
        self._has_checked_names |= step.valid_indices is None
        excess: Array = self.signs * (values - self.limits)
        return excess

    def convert_to_values(self, excess: Array) -> Array:
        values: Array = self.limits + self.signs * excess
        return values
