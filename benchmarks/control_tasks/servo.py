"""Noisy sensors: a positioning stage with a load disturbance."""

import gymnasium as gym
import numpy as np

STEP_SECONDS = 0.05
EPISODE_STEPS, SETPOINT_INTERVAL = 200, 50
MASS, DAMPING = 2.0, 1.0  # kg, N s/m
MAX_FORCE, DISTURBANCE_STD = 10.0, 1.0  # N
SENSOR_STD = (0.05, 0.3)  # m, m/s
END_STOP = 2.0  # m


class NoisyServo(gym.Env):
    """Penalizes the true position error and the force.

    Observation: measured position (m), measured velocity (m/s), setpoint (m). Action: force (N).
    """

    def __init__(self):
        self.action_space = gym.spaces.Box(-MAX_FORCE, MAX_FORCE, (1,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.setpoint = self.np_random.uniform(-1, 1, 2)
        self.velocity, self.step_count = 0.0, 0
        return self.get_observation(), {}

    def step(self, action):
        force = float(action[0])
        net_force = force + self.np_random.normal(0, DISTURBANCE_STD) - DAMPING * self.velocity
        self.velocity += STEP_SECONDS * net_force / MASS
        self.position += STEP_SECONDS * self.velocity
        if abs(self.position) > END_STOP:
            self.position, self.velocity = np.copysign(END_STOP, self.position), 0.0
        reward = -abs(self.setpoint - self.position) - 0.1 * (force / MAX_FORCE) ** 2
        self.step_count += 1
        if self.step_count % SETPOINT_INTERVAL == 0:
            self.setpoint = self.np_random.uniform(-1, 1)
        return self.get_observation(), reward, False, self.step_count >= EPISODE_STEPS, {}

    def get_observation(self):
        position_noise, velocity_noise = self.np_random.standard_normal(2) * SENSOR_STD
        return np.float32(
            [self.position + position_noise, self.velocity + velocity_noise, self.setpoint]
        )


class ServoPD:
    """Proportional-derivative control on the measured position and velocity."""

    def __init__(self, position_gain=24.0, velocity_gain=8.0):
        self.position_gain, self.velocity_gain = position_gain, velocity_gain

    def __call__(self, observation):
        position, velocity, setpoint = observation
        force = self.position_gain * (setpoint - position) - self.velocity_gain * velocity
        return np.float32([np.clip(force, -MAX_FORCE, MAX_FORCE)])
