"""A continuous stirred-tank reactor (CSTR) in physical units, and a PID controller as a baseline.

An exothermic reaction A -> B is held at a temperature set point by a cooling jacket. In the middle
of its range the reactor is open-loop unstable, between extinction and thermal runaway. The
constants are from Seborg, Edgar, Mellichamp and Doyle, Process Dynamics and Control.

    td3 check examples/reactor.py:Reactor
    td3 train examples/reactor.py:Reactor --out runs/reactor
    td3 eval runs/reactor --baseline examples/reactor.py:PID
"""

import math

import gymnasium as gym
import numpy as np

DILUTION_RATE = 1.0  # 1/min: flow rate over volume
FEED_CONCENTRATION = 1.0  # mol/L
PRE_EXPONENTIAL_FACTOR = 7.2e10  # 1/min
ACTIVATION_TEMPERATURE = 8750.0  # K: activation energy over the gas constant
REACTION_HEATING = 5e4 / 239  # K L/mol: heat of reaction over heat capacity
HEAT_TRANSFER_RATE = 5e4 / (100 * 239)  # 1/min: heat transfer over heat capacity
JACKET_LIMITS = (270.0, 330.0)  # K

SAMPLE_MINUTES = 0.05
SUBSTEPS = 10
SET_POINT_STEPS = 60  # between changes of the set point and the feed temperature
RUNAWAY_TEMPERATURE = 400.0  # K


class Reactor(gym.Env):
    """Observes concentration (mol/L), temperature, set point, error and feed temperature (K)."""

    def __init__(self, minutes=6.0):
        self.max_steps = round(minutes / SAMPLE_MINUTES)
        self.action_space = gym.spaces.Box(*JACKET_LIMITS, shape=(1,))
        self.observation_space = gym.spaces.Box(
            np.float32([0, 250, 320, -300, 340]), np.float32([1, 620, 360, 110, 360])
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.concentration = self.np_random.uniform(0.6, 0.9)
        self.temperature = self.np_random.uniform(320, 335)
        self.step_count = 0
        self.sample_operating_point()
        return self.get_observation(), {}

    def step(self, action):
        jacket_temperature, dt = float(action[0]), SAMPLE_MINUTES / SUBSTEPS
        for _ in range(SUBSTEPS):
            rate = PRE_EXPONENTIAL_FACTOR * math.exp(-ACTIVATION_TEMPERATURE / self.temperature)
            # Integrate the reaction exactly: an Euler step is unstable when rate * dt > 2.
            reacted = self.concentration * -math.expm1(-rate * dt)
            self.concentration += (
                DILUTION_RATE * (FEED_CONCENTRATION - self.concentration) * dt - reacted
            )
            feed_heating = DILUTION_RATE * (self.feed_temperature - self.temperature)
            jacket_heating = HEAT_TRANSFER_RATE * (jacket_temperature - self.temperature)
            self.temperature += (feed_heating + jacket_heating) * dt + REACTION_HEATING * reacted
        error = abs(self.set_point - self.temperature)
        self.step_count += 1
        if self.step_count % SET_POINT_STEPS == 0:
            self.sample_operating_point()
        # A time limit sets `truncated`. `terminated` would disable bootstrapping from this state.
        truncated = self.step_count >= self.max_steps
        info = {"error_kelvin": error, "runaway": self.temperature > RUNAWAY_TEMPERATURE}
        return self.get_observation(), -error, False, truncated, info

    def sample_operating_point(self):
        self.set_point = self.np_random.uniform(325, 355)
        self.feed_temperature = self.np_random.uniform(345, 355)

    def get_observation(self):
        error = self.set_point - self.temperature
        return np.float32(
            [self.concentration, self.temperature, self.set_point, error, self.feed_temperature]
        )


class PID:
    """Gains are from a grid search on episodes that `td3 eval` does not use."""

    def __init__(self, gain=12.0, integral_minutes=2.0, derivative_minutes=0.01):
        self.gain, self.integral_minutes = gain, integral_minutes
        self.derivative_minutes = derivative_minutes
        self.integral, self.previous_temperature = 0.0, None

    def __call__(self, observation):
        _, temperature, _, error, _ = observation
        derivative = (temperature - (self.previous_temperature or temperature)) / SAMPLE_MINUTES
        self.previous_temperature = temperature
        jacket_temperature = 300 + self.gain * (
            error + self.integral / self.integral_minutes - self.derivative_minutes * derivative
        )
        if JACKET_LIMITS[0] < jacket_temperature < JACKET_LIMITS[1]:  # anti-windup
            self.integral += error * SAMPLE_MINUTES
        return np.clip([jacket_temperature], *JACKET_LIMITS)
