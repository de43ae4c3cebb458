"""Energy arbitrage with a battery under hourly prices, and a rule-based baseline.

td3 train examples/battery.py:Battery --steps 30000 --out runs/battery
td3 eval runs/battery --baseline examples/battery.py:threshold_rule
"""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces

CAPACITY = 2000.0  # kWh
CHARGE_LIMIT, DISCHARGE_LIMIT = 500.0, 750.0  # kW
EFFICIENCY = 0.95  # of charging, and of discharging
DEGRADATION_COST = 0.005  # EUR per kWh bought or sold
MEAN_PRICE = 80.0  # EUR/MWh
EPISODE_HOURS = 7 * 24


class Battery(gym.Env):
    """The action is the power bought for one hour (negative sells), and the reward is in EUR."""

    action_space = spaces.Box(-DISCHARGE_LIMIT, CHARGE_LIMIT, shape=(1,))
    observation_space = spaces.Dict(
        hour=spaces.Discrete(24),
        price=spaces.Box(-np.inf, np.inf, shape=(1,)),
        stored=spaces.Box(0, CAPACITY, shape=(1,)),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed_hours, self.stored_energy = 0, 0.0
        self.price_noise = self.np_random.normal(0, 20)
        return self.get_observation(), {}

    def step(self, action):
        max_purchase = (CAPACITY - self.stored_energy) / EFFICIENCY
        purchase = min(max(float(action[0]), -self.stored_energy * EFFICIENCY), max_purchase)  # kWh
        self.stored_energy += purchase * EFFICIENCY if purchase > 0 else purchase / EFFICIENCY
        self.stored_energy = min(max(self.stored_energy, 0.0), CAPACITY)  # clip rounding errors
        profit = -purchase * self.compute_price() / 1000 - DEGRADATION_COST * abs(purchase)
        self.elapsed_hours += 1
        self.price_noise = 0.9 * self.price_noise + self.np_random.normal(0, 9)
        truncated = self.elapsed_hours == EPISODE_HOURS
        return self.get_observation(), profit, False, truncated, {"throughput_kwh": abs(purchase)}

    def compute_price(self):
        """Return the price in EUR/MWh, which has a morning peak and a higher evening peak."""
        phase = 2 * math.pi * self.elapsed_hours / 24
        mean = MEAN_PRICE + 25 * math.cos(2 * phase - 3.9) + 15 * math.cos(phase - 4.7)
        return mean + self.price_noise

    def get_observation(self):
        return {
            "hour": self.elapsed_hours % 24,
            "price": np.float32([self.compute_price()]),
            "stored": np.float32([self.stored_energy]),
        }


def threshold_rule(observation, margin=15.0):
    """Buy below MEAN_PRICE - `margin`, and sell above MEAN_PRICE + `margin`, at full power."""
    price = observation["price"][0]
    if abs(price - MEAN_PRICE) < margin:
        return [0.0]
    return [CHARGE_LIMIT if price < MEAN_PRICE else -DISCHARGE_LIMIT]
