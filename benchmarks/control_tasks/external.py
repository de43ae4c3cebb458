"""Third-party environments, unmodified, and their baseline controllers.

pcgym's declared dependencies include a CUDA build of PyTorch, which it does not need:

    pip install --no-deps -r benchmarks/control_tasks/pcgym.txt
"""

import math

import numpy as np


def create_pcgym_reactor():
    """pcgym's CSTR, configured as in its quick start: track a concentration setpoint."""
    import pcgym

    return pcgym.make_env(
        {
            "model": "cstr",
            "N": 100,
            "tsim": 25,
            "SP": {"Ca": [0.85] * 50 + [0.9] * 50},
            "x0": np.array([0.8, 330, 0.8]),
            "a_space": {"low": np.array([295]), "high": np.array([302])},
            "o_space": {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])},
            "r_scale": {"Ca": 1e3},
        }
    )


class PIController:
    """A PI controller with its output in [-1, 1], and conditional integration as anti-windup."""

    def __init__(self, gain, integral_gain, initial_output=0.0):
        self.gain, self.integral_gain, self.integral = gain, integral_gain, initial_output

    def compute_action(self, error):
        output = self.integral + self.gain * error
        if abs(output) < 1:
            self.integral += self.integral_gain * error
        return np.clip([output], -1, 1)


class ConcentrationPI(PIController):
    """For pcgym's CSTR. A warmer jacket lowers the concentration."""

    def __init__(self, gain=4.0, integral_gain=1.0):
        super().__init__(gain, integral_gain)

    def __call__(self, observation):
        # pcgym scales each observation from its own bounds to [-1, 1].
        concentration, setpoint = 0.85 + 0.15 * observation[0], 0.85 + 0.05 * observation[2]
        return self.compute_action((concentration - setpoint) / 0.05)


class CurrentPI(PIController):
    """For gym-electric-motor's permanently excited DC motor. Starts at the back-EMF."""

    def __init__(self, gain=0.5, integral_gain=0.1):
        super().__init__(gain, integral_gain, initial_output=0.275)

    def __call__(self, observation):
        (_, _, current, _, _), (reference,) = observation
        return self.compute_action(reference - current)


class EnergyPumping:
    """For MountainCarContinuous-v0: pushes in the direction of the velocity."""

    def __init__(self, force=0.2):
        self.force = force

    def __call__(self, observation):
        return np.float32([math.copysign(self.force, observation[1])])


class SwingUp:
    """For Pendulum-v1: energy control (Åström and Furuta 2000), then PD control near the top."""

    def __init__(self, energy_gain=1.0, angle_gain=10.0, velocity_gain=2.0):
        self.energy_gain = energy_gain
        self.angle_gain, self.velocity_gain = angle_gain, velocity_gain

    def __call__(self, observation):
        cosine, sine, velocity = observation
        if cosine > 0.85:
            torque = -self.angle_gain * math.atan2(sine, cosine) - self.velocity_gain * velocity
        else:
            energy_deficit = 15 * (1 - cosine) - velocity**2 / 2
            torque = self.energy_gain * energy_deficit * math.copysign(1, velocity)
        return np.float32([np.clip(torque, -2, 2)])
