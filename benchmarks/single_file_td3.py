"""TD3 on Pendulum as one hand-written JAX loop: the upper bound for td3's compiled loop.

It does the work of the `td3` preset, and has no metrics, checkpoints or validation.
"""

from itertools import pairwise

import jax
import jax.numpy as jnp

GAMMA, TAU, LEARNING_RATE, EPISODE_LENGTH = 0.99, 0.005, 3e-4, 200


def create_mlp(key, sizes):
    layers = []
    for layer_key, shape in zip(jax.random.split(key, len(sizes)), pairwise(sizes), strict=False):
        weights = (
            jax.random.uniform(layer_key, (shape[0] + 1, shape[1]), minval=-1) / shape[0] ** 0.5
        )
        layers.append((weights[:-1], weights[-1]))
    return layers


def apply_mlp(layers, x):
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def compute_q(critic, observation, action):
    return apply_mlp(critic, jnp.concatenate([observation, action], axis=1))[:, 0]


def apply_adam(parameters, gradients, optimizer):
    momentum, velocity, step = optimizer
    momentum = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, momentum, gradients)
    velocity = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, velocity, gradients)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.999 ** (step + 1)) / (1 - 0.9 ** (step + 1))
    parameters = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), parameters, momentum, velocity
    )
    return parameters, (momentum, velocity, step + 1)


def reset_pendulums(key, count):
    return jax.random.uniform(key, (count, 2), minval=-1) * jnp.array([jnp.pi, 1])


def observe_pendulums(state):
    return jnp.stack([jnp.cos(state[:, 0]), jnp.sin(state[:, 0]), state[:, 1]], axis=1)


def step_pendulums(state, torque):
    angle, velocity = state.T
    cost = ((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * velocity**2 + 0.001 * torque**2
    velocity = jnp.clip(velocity + (15 * jnp.sin(angle) + 3 * torque) * 0.05, -8, 8)
    return jnp.stack([angle + velocity * 0.05, velocity], axis=1), -cost


def create_state(env_count, hidden_sizes, buffer_size):
    keys = jax.random.split(jax.random.key(0), 5)
    actor = create_mlp(keys[0], [3, *hidden_sizes, 1])
    critics = [create_mlp(key, [4, *hidden_sizes, 1]) for key in keys[1:3]]

    def create_optimizer(parameters):
        return *(jax.tree.map(jnp.zeros_like, parameters) for _ in range(2)), jnp.float32(0)

    return {
        "actor": actor,
        "critics": critics,
        "targets": jax.tree.map(jnp.copy, (actor, critics)),
        "actor_optimizer": create_optimizer(actor),
        "critic_optimizer": create_optimizer(critics),
        "replay": jnp.zeros((buffer_size // env_count * env_count, 8)),
        "envs": reset_pendulums(keys[3], env_count),
        "step": jnp.int32(0),
        "key": keys[4],
    }


def run_vector_step(state, batch_size):
    """Step every environment, update the critics twice, and update the actor and targets once."""
    state, env_count, capacity = dict(state), len(state["envs"]), len(state["replay"])
    state["key"], action_key, reset_key, *update_keys = jax.random.split(state["key"], 5)
    observation = observe_pendulums(state["envs"])
    noise = 0.1 * jax.random.normal(action_key, (env_count, 1))
    action = jnp.clip(jnp.tanh(apply_mlp(state["actor"], observation)) + noise, -1, 1)
    envs, reward = step_pendulums(state["envs"], 2 * action[:, 0])
    rows = jnp.hstack([observation, action, reward[:, None], observe_pendulums(envs)])
    position = state["step"] * env_count % capacity
    state["replay"] = jax.lax.dynamic_update_slice(state["replay"], rows, (position, 0))
    state["step"] += 1
    is_done = state["step"] % EPISODE_LENGTH == 0
    state["envs"] = jnp.where(is_done, reset_pendulums(reset_key, env_count), envs)

    actor_target, critic_targets = state["targets"]
    for update_key in update_keys:
        index_key, noise_key = jax.random.split(update_key)
        size = jnp.minimum(state["step"] * env_count, capacity)
        batch = state["replay"][jax.random.randint(index_key, (batch_size,), 0, size)]
        observation, action, reward, next_observation = jnp.split(batch, [3, 4, 5], axis=1)
        noise = jnp.clip(0.2 * jax.random.normal(noise_key, action.shape), -0.5, 0.5)
        next_action = jnp.clip(jnp.tanh(apply_mlp(actor_target, next_observation)) + noise, -1, 1)
        next_qs = [compute_q(critic, next_observation, next_action) for critic in critic_targets]
        target_q = reward[:, 0] + GAMMA * jnp.minimum(*next_qs)

        def compute_critic_loss(critics, inputs=(observation, action), target_q=target_q):
            return sum(jnp.mean((compute_q(c, *inputs) - target_q) ** 2) for c in critics)

        state["critics"], state["critic_optimizer"] = apply_adam(
            state["critics"],
            jax.grad(compute_critic_loss)(state["critics"]),
            state["critic_optimizer"],
        )

    def compute_actor_loss(actor):
        action = jnp.tanh(apply_mlp(actor, observation))
        return -compute_q(state["critics"][0], observation, action).mean()

    state["actor"], state["actor_optimizer"] = apply_adam(
        state["actor"], jax.grad(compute_actor_loss)(state["actor"]), state["actor_optimizer"]
    )
    state["targets"] = jax.tree.map(
        lambda target, online: target + TAU * (online - target),
        state["targets"],
        (state["actor"], state["critics"]),
    )
    return state


def create_trainer(batch_size):
    """Return a compiled function from a state and a count of vector steps to the next state."""

    def run_steps(state, count):
        return jax.lax.fori_loop(0, count, lambda _, s: run_vector_step(s, batch_size), state)

    return jax.jit(run_steps, donate_argnames="state")
