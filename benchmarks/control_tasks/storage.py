"""Energy arbitrage with a battery and a generator."""

import math

import gymnasium as gym
import numpy as np

CAPACITY = 2000.0  # kWh
MAX_POWER = 500.0  # kW
EFFICIENCY = 0.95  # of charging, and of discharging
WEAR_COST = 0.005  # €/kWh
GENERATOR_POWER = 300.0  # kW
FUEL_COST = 100.0  # €/MWh
START_COST = 5.0  # €
EPISODE_HOURS = 168
PRICE_AUTOCORRELATION = 0.95
PRICE_INNOVATION_STD = 6.0  # €/MWh


class StorageSite(gym.Env):
    """One step is an hour and one episode a week. The reward is the profit in €.

    Observation: sine and cosine of the hour, price (€/MWh), charge (kWh), generator state.
    Action: charging power (kW), and a switch that runs the generator when it is above 0.
    """

    def __init__(self):
        self.action_space = gym.spaces.Box(np.float32([-MAX_POWER, -1]), np.float32([MAX_POWER, 1]))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (5,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge, self.is_generating = 0, 0.0, False
        stationary_std = PRICE_INNOVATION_STD / math.sqrt(1 - PRICE_AUTOCORRELATION**2)
        self.price_deviation = self.np_random.normal(0, stationary_std)
        return self.get_observation(), {}

    def step(self, action):
        price = self.get_price()
        min_power, max_power = -self.charge * EFFICIENCY, (CAPACITY - self.charge) / EFFICIENCY
        power = min(max(float(action[0]), min_power), max_power)
        self.charge += power * EFFICIENCY if power > 0 else power / EFFICIENCY
        reward = -power * price / 1000 - WEAR_COST * abs(power)

        was_generating, self.is_generating = self.is_generating, bool(action[1] > 0)
        if self.is_generating:
            reward += GENERATOR_POWER * (price - FUEL_COST) / 1000
            reward -= 0 if was_generating else START_COST

        self.hour += 1
        innovation = self.np_random.normal(0, PRICE_INNOVATION_STD)
        self.price_deviation = PRICE_AUTOCORRELATION * self.price_deviation + innovation
        return self.get_observation(), reward, False, self.hour >= EPISODE_HOURS, {}

    def get_price(self):
        phase = math.tau * self.hour / 24
        daily_cycle = 25 * math.cos(2 * phase - 3.9) + 15 * math.cos(phase - 4.7)
        return 80 + daily_cycle + self.price_deviation

    def get_observation(self):
        phase = math.tau * self.hour / 24
        return np.float32(
            [math.sin(phase), math.cos(phase), self.get_price(), self.charge, self.is_generating]
        )


class PriceThresholdRule:
    """Charges below one price and discharges above another. The generator has hysteresis."""

    def __call__(self, observation):
        _, _, price, _, is_generating = observation
        power = MAX_POWER if price < 65 else -MAX_POWER if price > 95 else 0
        should_generate = price >= 95 if is_generating else price > 108
        return np.float32([power, 1 if should_generate else -1])
