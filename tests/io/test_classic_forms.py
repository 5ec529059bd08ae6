"""The many ways in which programs lay out the steps that they pickle."""

import collections
import dataclasses
import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
import torch

import replaykit as rk
from replaykit.io import convert
from replaykit.io.containers.pickled import values
from tests.io.classic_memory import memory
from tests.io.helpers import assert_refused, assert_same, assert_same_episodes, noted, pickled

Transition = collections.namedtuple("Transition", "state action next_state reward")


def walk(env_id, count=40):
    """Steps of (obs, action, reward, next_obs, done) from random play."""
    env, steps = gym.make(env_id), []
    env.action_space.seed(0)
    obs = env.reset(seed=0)[0]
    while len(steps) < count:
        next_obs, reward, done, *_ = env.step(action := env.action_space.sample())
        steps.append((obs, action, reward, next_obs, done))
        obs = env.reset()[0] if done else next_obs
    return steps


def read(tmp_path, steps, protocol=4, **options):
    return convert(pickled(tmp_path / "memory", steps, protocol), **options)


@pytest.mark.parametrize(
    "change",
    [list, tuple, collections.deque, lambda x: [float(x[0]), *x[1:]], lambda x: [list(x)] * 2],
)
def test_lists_of_numpy_numbers(tmp_path, change):
    steps = [
        (change(a), [b], [np.float32(c)], change(d), e) for a, b, c, d, e in walk("CartPole-v1")
    ]
    got = read(tmp_path, steps).buffer[:]
    assert_same(got.obs, np.array([step[0] for step in steps]))
    assert_same(got.action, np.array([step[1] for step in steps]))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
@pytest.mark.parametrize(
    "order",
    [
        "obs,action,next_obs,reward,done",
        "obs,next_obs,action,reward,done",
        "obs,action,reward,done,next_obs",
        "obs,action,reward,next_obs,done,_",
    ],
)
def test_another_order_is_refused_until_it_is_stated(tmp_path, env_id, order):
    steps, names = walk(env_id), ["obs", "action", "reward", "next_obs", "done", "_"]
    expected = read(tmp_path, steps).buffer
    moved = [[(*step, {})[names.index(name)] for name in order.split(",")] for step in steps]
    assert_refused(pickled(tmp_path / "memory", moved), "taken as .obs, action, reward.*--order")
    assert_same_episodes(read(tmp_path, moved, order=order).buffer, expected)


def test_four_values_without_next_obs(tmp_path):
    steps = walk("CartPole-v1")
    short = [(obs, action, reward, done) for obs, action, reward, _, done in steps]
    assert_refused(pickled(tmp_path / "memory", short), "4 values.*--order")
    got = read(tmp_path, short, order=["obs", "action", "reward", "done"]).buffer[:]
    assert_same(got.next_obs, np.array([x[0] if x[4] else x[3] for x in steps[:-1]]))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_named_tuples_of_tensors_with_none_at_the_end(tmp_path, protocol):
    steps = walk("CartPole-v1")
    tutorial = collections.deque(
        Transition(
            torch.tensor(obs)[None],
            torch.tensor([[action]]),
            None if done else torch.tensor(next_obs)[None],
            torch.tensor([reward]),
        )
        for obs, action, reward, next_obs, done in steps
    )
    env = gym.make("CartPole-v1")
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    got = read(tmp_path, tutorial, protocol, order="obs action next_obs reward", **spaces).buffer[:]
    assert_same(
        (got.obs, got.action), (np.array([x[0] for x in steps]), np.array([x[1] for x in steps]))
    )
    assert got.terminated.tolist() == [x[4] for x in steps] and got.terminated.any()


@pytest.mark.parametrize("save", [torch.save, pickle.dump])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[3:, ::2, 1],
        lambda x: x[5],
        lambda x: x[0, 0].expand(3, 4),
        lambda x: x > 99,
        lambda x: x.half(),
        lambda x: x.bfloat16(),
        lambda x: torch.nn.Parameter(x.double()),
    ],
)
def test_tensors_are_read_as_torch_reads_them(tmp_path, save, change):
    steps = [
        (change(torch.tensor(a)), b, c, change(torch.tensor(d)), e) for a, b, c, d, e in memory()
    ]
    with open(tmp_path / "memory", "wb") as file:
        save(steps, file)
    expected = torch.stack([step[3] for step in steps]).detach()
    expected = expected.float() if expected.dtype == torch.bfloat16 else expected
    assert_same(convert(tmp_path / "memory").buffer[:].next_obs, expected.contiguous().numpy())


class Claim:
    """A tensor of three values, pickled with other arguments."""

    def __init__(self, *layout):
        self.layout = layout

    def __reduce__(self):
        function, arguments = torch.zeros(3).__reduce_ex__(4)
        return function, (arguments[0], *self.layout, *arguments[4:])


@pytest.mark.parametrize(
    "tensor, cause",
    [
        (Claim(1, (3,), (1,)), "more values"),
        (Claim(-1, (1,), (1,)), "more values"),
        (Claim(0, (2**40,), (0,)), "more values"),
        (Claim(2, (3,), (-1,)), "damaged"),
        (torch.zeros(3, dtype=torch.complex64), "real numbers"),
        (torch.eye(3).to_sparse(), "names torch"),
    ],
)
def test_tensors_that_cannot_be_read(tmp_path, tensor, cause):
    assert_refused(pickled(tmp_path / "memory", [(tensor, 0, 0, tensor, True)]), cause)


def test_dict_observations_two_flags_and_infos(tmp_path):
    obs = [{"t": t, "arm": {"angle": np.full(2, t / 2)}} for t in range(4)]
    steps = [(obs[t], 0, 1, obs[t + 1], False, t == 2, {"lives": 3 - t}) for t in range(3)]
    order = "obs,action,reward,next_obs,terminated,truncated,info"
    got = read(tmp_path, steps, order=order).buffer[2]
    assert (got.next_obs["t"], got.next_obs["arm"]["angle"].tolist()) == (3, [1.5, 1.5])
    assert (got.terminated, got.truncated, got.extras["lives"]) == (False, True, 1)
    steps[1][-1].clear()
    assert noted(read(tmp_path, steps, order=order), "infos are left out")


def test_steps_as_dicts(tmp_path):
    expected = read(tmp_path, memory()).buffer
    steps = [dict(zip(["s", "action", "reward", "s2", "done"], x, strict=True)) for x in memory()]
    assert_refused(pickled(tmp_path / "memory", steps), "lacks obs.*--keys")
    assert_same_episodes(
        read(tmp_path, steps, keys={"obs": "s", "next_obs": "s2"}).buffer, expected
    )


class Memory:
    def __init__(self, **more):
        vars(self).update(steps=memory(), kind=Transition, rng=random.Random(0), size=4, **more)


@dataclasses.dataclass(slots=True)
class Step:
    obs: object
    action: object
    reward: object
    next_obs: object
    done: object


@pytest.mark.parametrize(
    "value, protocol",
    [
        (Memory(), 0),
        (Memory(priorities=np.ones(4), losses=[0.5]), 4),
        ({"memory": list(memory()), "epsilon": 0.1}, 4),
        ([Step(*step) for step in memory()], 4),
    ],
)
def test_steps_inside_objects_of_other_classes(tmp_path, value, protocol):
    expected = read(tmp_path, memory()).buffer
    assert_same_episodes(read(tmp_path, value, protocol).buffer, expected)


def test_an_object_with_two_memories_is_refused(tmp_path):
    path = pickled(tmp_path / "memory", Memory(recent=memory()))
    assert_refused(path, "several lists: steps, recent")


def test_a_pickle_of_dicts_that_repeat_each_other_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "_ENTRY_COST", 2**20)
    level = {"a": 1}
    for _ in range(8):
        level = dict.fromkeys(range(99), level)
    assert_refused(pickled(tmp_path / "memory", level), "repeats its parts")


@pytest.mark.parametrize(
    "order, cause",
    [
        ("obs,action,gain,done", "'gain' where it needs a field"),
        ("obs,reward,done", "lacks action"),
        ("obs,obs,action,reward,done", "names obs twice"),
    ],
)
def test_a_bad_order_is_refused_before_reading(order, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        convert("absent", order=order)
    assert not isinstance(caught.value, rk.FormatError)
