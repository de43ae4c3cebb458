"""Runs blocks of updates on a second thread while the environments step.

The run stays deterministic, because the behavior policy changes only when the next block is
submitted, however early the previous one finished.
"""

import gc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from td3.backend.initialization import choose_thread_count, pause_garbage_collection
from td3.config import Config
from td3.errors import DivergedError, RunError
from td3.inference.graph import InferenceGraph, get_graph_state, restore_graph
from td3.inference.snapshot import NetworkSnapshot
from td3.replay.samplers import UpdateBlock
from td3.seeding import RandomStream, create_rng
from td3.types import Array, EnvSpec, FeatureExtractorSpec, Normalization, StateDict, Tensor

if TYPE_CHECKING:
    from td3.algorithm.compiled import CompiledLearner
    from td3.backend.base import Compiler


class PendingBlock(NamedTuple):
    future: Future[tuple[Tensor, Tensor]]
    indices: Array
    update_count: int  # once it has finished


class AsyncLearner:
    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        seed: int,
        update_priorities: Callable[[Array, Array], None],
        extractor: FeatureExtractorSpec | None = None,
    ) -> None:
        self.config, self.spec, self.seed, self.extractor = config, spec, seed, extractor
        self.update_priorities = update_priorities
        self.update_count = 0  # including the pending block
        self.compiler: Compiler | None = None  # if set before the first update, replaces jax.jit
        self._saved_variables: dict[str, Array] | None = None  # until `compiled` is built
        self._latest_snapshot: NetworkSnapshot | None = None
        self._behavior_snapshot: NetworkSnapshot | None = None
        self._averaged_policy: InferenceGraph | None = None
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="td3-learner")
        self._pending_block: PendingBlock | None = None

    @cached_property
    def compiled(self) -> "CompiledLearner":
        """Built on first use, so that a loaded policy acts without importing a framework."""
        choose_thread_count(self.config.batch_size * self.config.max_width**2)
        from td3.algorithm.compiled import CompiledLearner

        rng = create_rng(self.seed, RandomStream.WEIGHTS)
        with pause_garbage_collection():
            compiled = CompiledLearner(self.config, self.spec, rng, self.extractor, self.compiler)
        if self._saved_variables:
            try:
                compiled.set_variables(self._saved_variables)
            except (KeyError, ValueError) as error:
                raise RunError(
                    f"The run's weights do not match the settings in its run.json: {error}"
                ) from None
            self._saved_variables = None
        return compiled

    def submit_updates(self, block: UpdateBlock, normalization: Normalization) -> None:
        """Queue `block`, and then wait for the previous one, so that the thread is never idle."""
        if not self._latest_snapshot:
            self.get_latest_snapshot()
        with pause_garbage_collection():  # the first call traces the update
            call = self.compiled.prepare_updates(block.batches, block.noise, normalization)
        future = self._executor.submit(call)
        self._behavior_snapshot = self.get_latest_snapshot()
        self.update_count += len(block.indices)
        self._pending_block = PendingBlock(future, block.indices, self.update_count)

    def wait_for_updates(self) -> None:
        """Finish the pending block. If it failed, every later call raises too."""
        if not self._pending_block:
            return
        future, indices, update_count = self._pending_block
        td_errors, flat_values = map(np.asarray, future.result())
        if not np.isfinite(td_errors).all():
            raise DivergedError(
                f"The critics diverged: their TD errors are not finite at update {update_count:,}. "
                "Lower critic_lr, or enable normalize_observations and scale_rewards."
            )
        self._pending_block = None
        self.update_priorities(indices, td_errors)
        self._latest_snapshot = self.compiled.create_snapshot(flat_values)
        # The window grows with the run, so early progress is not delayed (Shamir and Zhang 2013).
        window = self.config.policy_averaging * update_count / self.config.block_size
        if window >= 1:
            actor = self._latest_snapshot.actor
            self._averaged_policy = (self._averaged_policy or actor).interpolate_weights(
                actor, 1 / window
            )

    def compile_updates(self, block: UpdateBlock, normalization: Normalization) -> None:
        """Do the one-time work of the first block now, and discard its result."""
        self.get_latest_snapshot().actor(np.zeros((1, self.spec.observation_dim)))
        variables = self.compiled.get_variables()
        self._executor.submit(self.compiled.run_updates, *block[1:], normalization).result()
        self.compiled.set_variables(variables)
        gc.freeze()  # a later collection of the traced graph's objects would pause the caller

    def get_latest_snapshot(self) -> NetworkSnapshot:
        """Return the networks after all submitted updates."""
        self.wait_for_updates()
        self._latest_snapshot = self._latest_snapshot or self.compiled.create_snapshot()
        return self._latest_snapshot

    def get_behavior_snapshot(self) -> NetworkSnapshot:
        """Return the networks from before the last submitted block, without waiting."""
        return self._behavior_snapshot or self.get_latest_snapshot()

    def get_averaged_policy(self) -> InferenceGraph:
        """Return the actor, with its weights averaged if `policy_averaging` is set."""
        snapshot = self.get_latest_snapshot()
        return self._averaged_policy or snapshot.actor

    def get_critics_snapshot(self) -> NetworkSnapshot:
        """Return the latest snapshot, with the critics that a format-1 run did not store in it."""
        if not self.get_latest_snapshot().critics:
            self._latest_snapshot = self.compiled.create_snapshot()
        return self.get_latest_snapshot()

    def get_networks_state(self) -> StateDict | None:
        """Return None if the networks were never built, because the seed determines them."""
        if not self._latest_snapshot:
            return None
        snapshot = self.get_latest_snapshot()
        return {
            "variables": self._saved_variables or self.compiled.get_variables(),
            "latest_snapshot": snapshot.get_state(),
            "averaged_policy": get_graph_state(self._averaged_policy),
        }

    def get_state(self) -> StateDict:
        behavior, extractor = self._behavior_snapshot, self.extractor
        return {
            "update_count": self.update_count,
            "networks": self.get_networks_state(),
            "behavior_snapshot": behavior.get_state() if behavior else None,
            "extractor": extractor
            and {"config_json": extractor.config_json, "weights": extractor.weights},
        }

    def replace_networks(self, update_count: int, networks: StateDict | None) -> None:
        """Continue from a result of `get_networks_state`. No block may be pending."""
        self.update_count, self._behavior_snapshot = update_count, None
        if networks:
            vars(self).pop("compiled", None)
            self._saved_variables = networks["variables"]
            self._latest_snapshot = NetworkSnapshot.from_state(networks["latest_snapshot"])
            self._averaged_policy = restore_graph(networks["averaged_policy"])

    def set_state(self, state: StateDict) -> None:
        """Restore a learner that has not been used yet."""
        self.replace_networks(state["update_count"], state["networks"])
        if behavior := state["behavior_snapshot"]:
            self._behavior_snapshot = NetworkSnapshot.from_state(behavior)
        if extractor := state["extractor"]:
            self.extractor = FeatureExtractorSpec(extractor["config_json"], extractor["weights"])
