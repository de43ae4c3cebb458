"""One contestant of compiled_loop.py. Each request is a duration, and is answered with a rate."""

import logging
import tempfile
from pathlib import Path

from timing import RateMeter
from workers import serve_requests

ENV = "phys2d/Pendulum-v0"
RANDOM_STEPS = 1024


def get_td3_settings(env_count, update_count, **settings):
    return settings | {
        "n_envs": env_count,
        "updates_per_step": update_count / env_count,
        "learning_starts": RANDOM_STEPS,
        "eval_episodes": 0,
    }


def create_td3(seed_count, **work):
    import td3

    logging.getLogger("td3").setLevel(logging.ERROR)  # these runs are too short to learn
    settings = get_td3_settings(**work)
    if seed_count == 1:
        agent = td3.TD3(ENV, "td3", **settings).learn(RANDOM_STEPS)
        return RateMeter(agent.learn, agent.config.block_size * work["env_count"] // 2)

    def measure_group(seconds):
        """Each call compiles, so the time is read from the metrics after the first updates."""
        with tempfile.TemporaryDirectory() as directory:
            steps = 2000 + 1000 * max(1, round(seconds / 5))
            runs = td3.train_seeds(
                ENV,
                range(seed_count),
                Path(directory),
                steps,
                "td3",
                vmap_seeds="always",
                **settings,
            )
            _, first, *_, last = td3.TD3.load(runs[0], replay=False).metrics
        return (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])

    return measure_group


def create_single_file(env_count, batch_size, hidden_sizes, buffer_size, precision, **_):
    import jax
    from single_file_td3 import create_state, create_trainer

    precision = {"tf32": "tensorfloat32"}.get(precision, precision)
    jax.config.update("jax_default_matmul_precision", precision)
    run_steps, state = (
        create_trainer(batch_size),
        create_state(env_count, hidden_sizes, buffer_size),
    )

    def run(step_count):
        nonlocal state
        state = jax.block_until_ready(run_steps(state, step_count // env_count))

    return RateMeter(run, 4 * env_count)


def create_rejax(seed_count, env_count, update_count, batch_size, buffer_size, **_):
    """Its networks are always 64-64, and its actor maximizes the mean of the critics."""
    import jax
    import rejax

    algorithm = rejax.TD3.create(
        env="Pendulum-v1",
        num_envs=env_count,
        num_epochs=update_count,
        batch_size=batch_size,
        buffer_size=buffer_size,
        fill_buffer=RANDOM_STEPS,
        exploration_noise=0.2,
        actor_kwargs={"activation": "relu"},
        critic_kwargs={"activation": "relu"},
    )
    iteration_steps = algorithm.policy_delay * env_count

    def run_seed(state, step_count):
        return jax.lax.fori_loop(
            0, step_count // iteration_steps, lambda _, s: algorithm.train_iteration(s), state
        )

    keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
    if seed_count == 1:
        state, run_seeds = jax.jit(algorithm.init_state)(keys[0]), run_seed
    else:
        state = jax.jit(jax.vmap(algorithm.init_state))(keys)
        run_seeds = jax.vmap(run_seed, (0, None))
    run_seeds = jax.jit(run_seeds, donate_argnums=0)

    def run(step_count):
        nonlocal state
        state = jax.block_until_ready(run_seeds(state, step_count))

    run(RANDOM_STEPS + iteration_steps)
    return RateMeter(run, 32 * iteration_steps)


def answer_requests(library, **work):
    create = {"td3": create_td3, "single file": create_single_file, "Rejax": create_rejax}[library]
    measure_rate = create(**work)
    seconds = yield
    while True:
        seconds = yield work["seed_count"] * measure_rate(seconds)


if __name__ == "__main__":
    serve_requests(answer_requests)
