"""After the first call, `act` and `observe` do no one-time work that would block a control loop."""

import pytest
from helpers import SMALL_CONFIG, run_python

PROGRAM = f"""
import sys
import gymnasium, td3

def record_function_start(code, offset):
    function_names.add(code.co_qualname)
    return sys.monitoring.DISABLE

def is_update_traced():  # a compiled update does not call the Python method
    return "TD3Learner.update_step" in function_names

function_names, tool, event = set(), sys.monitoring.PROFILER_ID, sys.monitoring.events.PY_START
sys.monitoring.use_tool_id(tool, "test")
sys.monitoring.register_callback(tool, event, record_function_start)
sys.monitoring.set_events(tool, event)

env = gymnasium.make("Pendulum-v1")
agent = td3.TD3.from_spaces(env.observation_space, env.action_space, **{SMALL_CONFIG})
observation, _ = env.reset(seed=0)
env.step(agent.act(observation))
assert is_update_traced()
initial_modules, function_names = set(sys.modules), set()
sys.monitoring.restart_events()

for _ in range(1100):
    action = agent.act(observation)
    next_observation, reward, terminated, truncated, _ = env.step(action)
    agent.observe(observation, action, reward, next_observation, terminated, truncated)
    observation = env.reset()[0] if truncated else next_observation
assert agent.updates and agent.metrics
print(is_update_traced(), sorted(set(sys.modules) - initial_modules))
"""


@pytest.mark.slow
@pytest.mark.backend
def test_nothing_is_imported_or_traced_after_first_call():
    assert run_python(PROGRAM) == "False []\n"
