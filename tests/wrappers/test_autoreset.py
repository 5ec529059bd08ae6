import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from replaykit.wrappers.autoreset import AutoresetTracker, autoreset_mode
from tests.wrappers.scripted import MODES, Counter


@pytest.mark.parametrize("mode", MODES)
def test_one_loop_serves_every_mode_and_held_steps_never_change(mode):
    tracker = AutoresetTracker(SyncVectorEnv([Counter], autoreset_mode=mode, copy=False))
    tracker.reset()
    steps = []
    for _ in range(5):
        steps.append(tracker.step(np.array([0])))
        tracker.reset_ended()
    real = [(step.obs.item(), step.next_obs.item()) for step in steps if step.real[0]]
    assert real[:4] == [(0, 1), (1, 2), (10, 11), (11, 12)]


def test_a_wrapper_may_state_another_mode():
    env = VectorWrapper(SyncVectorEnv([Counter], autoreset_mode=AutoresetMode.DISABLED))
    assert autoreset_mode(env) is AutoresetMode.DISABLED
    env.metadata = {"autoreset_mode": "SameStep"}
    assert autoreset_mode(VectorWrapper(env)) is AutoresetMode.SAME_STEP


@pytest.mark.parametrize(
    ("final", "message"), [({}, "final_obs"), ({"final_obs": np.zeros((1, 2))}, "shape")]
)
def test_an_unusable_final_observation_is_named(final, message):
    class Lossy(VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], final

    base = SyncVectorEnv([lambda: Counter(1)], autoreset_mode=AutoresetMode.SAME_STEP)
    tracker = AutoresetTracker(Lossy(base))
    tracker.reset()
    with pytest.raises(ValueError, match=message):
        tracker.step(np.array([0]))
