"""One contestant of throughput.py. It responds to each request with operations per second."""

import gymnasium as gym
from learners import create_learner
from timing import RateMeter, repeat_call
from workers import serve_requests

RANDOM_STEPS = 1024


def serve_turns(library, env, settings):
    """Yield the learner's info, and then the rate of each requested (operation, seconds)."""
    settings = settings | {"learning_starts": RANDOM_STEPS}
    learner = create_learner(library, gym.make(env), 0, settings)
    learner.learn(RANDOM_STEPS)
    meters = {
        "learn": RateMeter(learner.learn, multiple=256),  # whole blocks for every contestant
        "predict": RateMeter(repeat_call(learner.predict, learner.observation, None)),
    }
    operation, seconds = yield learner.info
    while True:
        operation, seconds = yield meters[operation](seconds)


if __name__ == "__main__":
    serve_requests(serve_turns)
