"""Setpoint tracking with two coupled inputs: the quadruple-tank process (Johansson 2000).

The constants are those of the paper's minimum-phase operating point.
"""

import gymnasium as gym
import numpy as np

STEP_SECONDS = 3.0
EPISODE_STEPS, SETPOINT_INTERVAL = 200, 100
TANK_AREAS = np.array([28.0, 32.0, 28.0, 32.0])  # cm²
OUTLET_AREAS = np.array([0.071, 0.057, 0.071, 0.057])  # cm²
GRAVITY = 981.0  # cm/s²
MAX_LEVEL, MAX_VOLTAGE = 20.0, 10.0  # cm, V
# Flow into each tank per volt of each pump, in cm³/(V s).
PUMP_FLOWS = np.array([[0.7, 0], [0, 0.6], [0, 0.4], [0.3, 0]]) * [3.33, 3.35]
# Each tank loses its outflow. Tanks 3 and 4 drain into tanks 1 and 2.
DRAINAGE = np.eye(4, k=2) - np.eye(4)


class QuadrupleTank(gym.Env):
    """Penalizes the level errors of the two lower tanks.

    Observation: four levels and two setpoints (cm). Action: two pump voltages (V).
    """

    def __init__(self):
        self.action_space = gym.spaces.Box(0.0, MAX_VOLTAGE, (2,))
        self.observation_space = gym.spaces.Box(0.0, MAX_LEVEL, (6,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.levels = self.np_random.uniform([8, 8, 1, 1], [16, 16, 3, 3])
        self.step_count = 0
        self.sample_setpoints()
        return self.get_observation(), {}

    def step(self, action):
        outflows = OUTLET_AREAS * np.sqrt(2 * GRAVITY * self.levels)
        net_flows = PUMP_FLOWS @ action + DRAINAGE @ outflows
        self.levels = (self.levels + STEP_SECONDS * net_flows / TANK_AREAS).clip(0, MAX_LEVEL)
        reward = -float(np.abs(self.setpoints - self.levels[:2]).sum())
        self.step_count += 1
        if self.step_count % SETPOINT_INTERVAL == 0:
            self.sample_setpoints()
        return self.get_observation(), reward, False, self.step_count >= EPISODE_STEPS, {}

    def sample_setpoints(self):
        self.setpoints = self.np_random.uniform(9, 15, 2)

    def get_observation(self):
        return np.concatenate([self.levels, self.setpoints], dtype=np.float32)


class DecentralizedPI:
    """One PI loop from each lower tank to its pump, with conditional integration as anti-windup."""

    def __init__(self, gain=8.0, integral_gain=2.0):
        self.gain, self.integral_gain = gain, integral_gain
        self.integral = np.full(2, 3.0)  # V, the nominal operating point

    def __call__(self, observation):
        errors = observation[4:] - observation[:2]
        voltages = self.integral + self.gain * errors
        limited_voltages = voltages.clip(0, MAX_VOLTAGE)
        self.integral += self.integral_gain * errors * (voltages == limited_voltages)
        return np.float32(limited_voltages)
