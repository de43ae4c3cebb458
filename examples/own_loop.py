"""TD3 on Pendulum-v1 in a custom training loop: python examples/own_loop.py [EPISODES]"""

import statistics
import sys

import gymnasium as gym

from td3 import TD3

env = gym.make("Pendulum-v1")
agent = TD3.from_spaces(env.observation_space, env.action_space, preset="tutorial", seed=0)

episode_count = int(sys.argv[1]) if sys.argv[1:] else 50
returns = []
for episode in range(1, episode_count + 1):
    observation, _ = env.reset(seed=episode)
    returns.append(0.0)
    is_done = False
    while not is_done:
        action = agent.act(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        agent.observe(observation, action, reward, next_observation, terminated, truncated)
        observation, is_done = next_observation, terminated or truncated
        returns[-1] += reward
    if episode % 10 == 0:
        mean_return = statistics.fmean(returns[-10:])
        print(f"episodes {episode - 9}-{episode}: mean return {mean_return:.1f}")
