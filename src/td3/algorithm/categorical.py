"""The categorical critic (Bellemare, Dabney and Munos 2017), as FastTD3 uses it.

A critic outputs logits over fixed returns, called atoms. Its Q-value is their expectation.
"""

import numpy as np

from td3.algorithm.targets import TargetValues
from td3.backend.base import ops
from td3.types import Array, Tensor


def project_distribution(probabilities: Tensor, returns: Tensor, atoms: Array) -> Tensor:
    """Divide the probability of each return between its two nearest atoms (equation 7).

    A sum over all pairs is deterministic on a GPU, and adding at computed indices is not.

    Args:
        probabilities: [batch, atom].
        returns: The value that each probability belongs to, [batch, atom].
        atoms: Evenly spaced and increasing, [atom].
    """
    positions = (ops.clip(returns, atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
    distances = ops.abs(positions[:, :, None] - np.arange(len(atoms), dtype=np.float32))
    return ops.sum(probabilities[:, :, None] * ops.relu(1 - distances), axis=1)


class CategoricalTargets(TargetValues):
    """Its TD target is a distribution, [batch, atom], where a scalar critic's is [batch]."""

    def __init__(self, value_limit: float, atom_count: int) -> None:
        super().__init__()
        self.atoms = np.linspace(-value_limit, value_limit, atom_count, dtype=np.float32)

    def select_minimum(self, logits: Tensor) -> Tensor:
        """Return the whole distribution of the critic with the smallest expectation."""
        probabilities = ops.softmax(logits)
        indices = ops.argmin(ops.sum(probabilities * self.atoms, axis=2), axis=1)
        return ops.sum(probabilities * ops.one_hot(indices, logits.shape[1])[:, :, None], axis=1)

    def compute_td_target(self, reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
        returns = reward[:, None] + discount[:, None] * self.atoms
        return project_distribution(next_q, returns, self.atoms)

    def compute_loss(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy, and the TD errors of the expectations as [batch, critic]."""
        target = target[:, None]
        cross_entropy = -ops.sum(target * ops.log_softmax(logits), axis=2)
        td_errors = ops.sum((ops.softmax(logits) - target) * self.atoms, axis=2)
        return ops.sum(ops.mean(cross_entropy, axis=0)), td_errors
