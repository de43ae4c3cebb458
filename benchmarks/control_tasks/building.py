"""Slow thermal dynamics: floor heating, whose slab delays the effect of an action by hours."""

import math

import gymnasium as gym
import numpy as np

STEP_HOURS = 0.25
EPISODE_STEPS = 288
MAX_POWER = 12.0  # kW
SLAB_CAPACITY, ROOM_CAPACITY = 6.0, 3.0  # kWh/K
SLAB_CONDUCTANCE, WALL_CONDUCTANCE = 1.0, 0.25  # kW/K
PEAK_SOLAR_GAIN = 3.0  # kW
SETPOINT = 21.0  # °C
ENERGY_WEIGHT = 0.05  # K/kW


class FloorHeating(gym.Env):
    """One step is 15 minutes and one episode three days. Penalizes temperature error and energy.

    Observation: room, slab and outdoor temperature (°C), sine and cosine of the hour.
    Action: heating power (kW).
    """

    def __init__(self):
        self.action_space = gym.spaces.Box(0.0, MAX_POWER, (1,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (5,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.room = self.np_random.uniform(18, 23)
        self.slab = self.room + self.np_random.uniform(0, 6)
        self.mean_outdoor = self.np_random.uniform(-8, 8)
        return self.get_observation(), {}

    def step(self, action):
        power = float(action[0])
        solar_gain = PEAK_SOLAR_GAIN * max(0.0, -math.cos(self.get_phase()))
        slab_flow = SLAB_CONDUCTANCE * (self.slab - self.room)
        wall_flow = WALL_CONDUCTANCE * (self.room - self.get_outdoor_temperature())
        self.slab += STEP_HOURS * (power - slab_flow) / SLAB_CAPACITY
        self.room += STEP_HOURS * (slab_flow + solar_gain - wall_flow) / ROOM_CAPACITY
        self.mean_outdoor += self.np_random.normal(0, 0.1)
        self.step_count += 1
        reward = -abs(self.room - SETPOINT) - ENERGY_WEIGHT * power
        return self.get_observation(), reward, False, self.step_count >= EPISODE_STEPS, {}

    def get_phase(self):
        return math.tau * self.step_count * STEP_HOURS / 24

    def get_outdoor_temperature(self):
        return self.mean_outdoor - 4 * math.cos(self.get_phase() - 0.8)

    def get_observation(self):
        phase, outdoor = self.get_phase(), self.get_outdoor_temperature()
        return np.float32([self.room, self.slab, outdoor, math.sin(phase), math.cos(phase)])


class HeatingCurve:
    """Feedforward of the heat loss, with proportional feedback on room and slab temperature."""

    def __init__(self, room_gain=32.0, slab_gain=4.0):
        self.room_gain, self.slab_gain = room_gain, slab_gain

    def __call__(self, observation):
        room, slab, outdoor, _, _ = observation
        heat_loss = WALL_CONDUCTANCE * (SETPOINT - outdoor) - PEAK_SOLAR_GAIN / math.pi
        slab_error = SETPOINT + heat_loss / SLAB_CONDUCTANCE - slab
        power = heat_loss + self.room_gain * (SETPOINT - room) + self.slab_gain * slab_error
        return np.float32([np.clip(power, 0, MAX_POWER)])
