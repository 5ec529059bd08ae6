import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import chisquare

import replaykit as rk
from tests.twin import Screen, Twin, identical, same_batches


def at(place, goal=-1):
    return {"achieved_goal": np.float32([place]), "desired_goal": np.float32([goal])}


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=-1)


def sparse(achieved, desired, info):
    return reached(achieved, desired, info) - 1.0


def walk(buffer, places, end=False, **options):
    """One step from each of `places` to the next."""
    for time in range(len(places) - 1):
        last = end and time == len(places) - 2
        buffer.add(at(places[time]), 0, -1, at(places[time + 1]), False, last, **options)
    return buffer


def goals(batch):
    return batch.obs["desired_goal"][:, 0]


def test_the_final_goal_is_the_last_outcome():
    buffer = walk(rk.ReplayBuffer(9, seed=0), [4, 5, 6, 7, 8], end=True)
    batch = rk.Hindsight(buffer, sparse, strategy="final", seed=0).sample(100)
    assert sorted(goals(batch)) == [-1] * 20 + [8] * 80
    assert identical(batch.next_obs["desired_goal"], batch.obs["desired_goal"])
    assert identical(batch.reward == 0, (batch.id == 3) & (goals(batch) == 8))
    assert (goals(buffer[:]) == -1).all()


def test_a_window_is_cut_where_the_new_goal_ends_the_episode():
    buffer = walk(rk.ReplayBuffer(9, n_step=3, gamma=0.5, seed=0), [4, 5, 6, 7], end=True)
    batch = rk.Hindsight(buffer, sparse, compute_terminated=reached, share=1, seed=0).sample(100)
    step = batch[(batch.id == 0) & (goals(batch) == 6)][0]
    assert (step.reward, step.terminated, step.truncated, step.discount) == (-1, True, False, 0)
    assert identical(step.next_obs, at(6, goal=6))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("future", [6, 7, 8]), ("episode", [4, 5, 6, 7, 8]), ("final", [8])],
)
def test_goals_come_evenly_from_what_is_stored_of_an_unfinished_episode(strategy, expected):
    buffer = rk.ReplayBuffer(10, seed=0)
    hindsight = rk.Hindsight(buffer, sparse, strategy=strategy, share=1, seed=0)
    for place in range(8):
        walk(buffer, [place, place + 1])
        walk(buffer, [100 + place, 101 + place], stream=5)
        hindsight.sample(1)
    batch = hindsight.sample(20_000)
    found, counts = np.unique(goals(batch[batch.id == 10]), return_counts=True)
    assert found.tolist() == expected
    assert len(found) == 1 or chisquare(counts).pvalue > 1e-4


class Maze:
    """Few places, so that goals are often met. Each visit has a picture and a text of its own."""

    def __init__(self, rng):
        self.rng, self.screen = rng, Screen(rng)
        self.step()

    def step(self):
        place = {"x": self.rng.integers(3), "y": self.rng.integers(2, size=2)}
        goal = {"x": np.int64(9), "y": np.array([9, 9])}
        self.obs = {"achieved_goal": place, "desired_goal": goal, "view": self.screen.step()}
        self.obs["note"] = str(self.rng.random())
        return self.obs


def maze_ends(achieved, desired, info):
    return (achieved["x"] == desired["x"]) & (achieved["y"] == desired["y"]).all(axis=-1)


def maze_reward(achieved, desired, info):
    return 4.0 * maze_ends(achieved, desired, info) - info["toll"]


def check_row(step, twin, buffer, hindsight):
    """Whether it was relabelled. It must be what a walk through the twin's steps gives."""
    goal, window = step.obs["desired_goal"], twin.window(step.id, buffer.n_step)
    relabelled = goal["x"] != 9
    rewards, ended = [s.reward for s in window], window[-1].terminated
    if relabelled:
        episode = [s for s in twin.steps if s.episode == window[0].episode]
        allowed = {"episode": episode, "final": episode[-1:], "future": twin.window(step.id, 999)}
        outcomes = [s.next_obs["achieved_goal"] for s in allowed[hindsight.strategy]]
        assert any(identical(goal, outcome) for outcome in outcomes)
        ends = [maze_ends(s.next_obs["achieved_goal"], goal, None) for s in window]
        if hindsight.compute_terminated:
            ended = any(ends)
            window = window[: ends.index(True) + 1] if ended else window
        rewards = [maze_reward(s.next_obs["achieved_goal"], goal, s.extras) for s in window]
    rewards = (hindsight.transform_reward or np.array)(np.array(rewards))
    first, last = window[0], window[-1]
    assert step.reward == sum(0.5**time * reward for time, reward in enumerate(rewards))
    assert (step.terminated, step.truncated) == (ended, last.truncated)
    assert step.discount == (0 if ended else 0.5 ** len(window))
    assert identical(step.obs, first.obs | {"desired_goal": goal})
    assert identical(step.next_obs, last.next_obs | {"desired_goal": goal})
    assert identical((step.extras, step.next_extras), (first.extras, last.extras))
    assert step.action == first.action
    return relabelled


@pytest.mark.parametrize("seed", range(18))
def test_it_agrees_with_a_twin(seed):
    rng = np.random.default_rng(seed)
    kind = rng.choice([rk.ReplayBuffer, rk.PrioritizedReplayBuffer])
    options = {"gamma": 0.5, "extras": {"toll": 0}, "seed": seed}
    buffers = [kind(rng.choice([5, 60]), n_step=rng.choice([1, 3, 9]), **options) for _ in range(2)]
    buffers = buffers[: 1 + (seed % 4 == 3)]
    twins, mazes = [Twin(b.capacity) for b in buffers], [Maze(rng) for _ in range(3 * len(buffers))]
    source = rk.Mixture(buffers, seed=seed) if len(buffers) > 1 else buffers[0]
    hindsight = rk.Hindsight(
        source, maze_reward, compute_terminated=maze_ends if seed % 2 else None,
        strategy=["future", "final", "episode"][seed % 3], share=0.75, seed=seed,
    )  # fmt: skip
    if seed % 5 == 0:
        hindsight.transform_reward = lambda rewards: np.clip(2 * rewards, -3, 3)
    for _ in range(250):
        stream = int(rng.integers(len(mazes)))
        maze, buffer, twin = mazes[stream], buffers[stream // 3], twins[stream // 3]
        terminated, truncated, unflagged = rng.random(3) < 0.03
        cleared, sampled = rng.random(2) < [0.005, 0.1]
        if cleared:
            buffer.clear()
            twin.steps, twin.open = [], {}
        step = maze.obs, rng.integers(5), float(rng.integers(3)), maze.step(), terminated, truncated
        extras = {"toll": rng.integers(3)}
        buffer.add(*step, stream=stream, extras=extras)
        twin.add(*step, stream, extras)
        if unflagged:
            maze.step()
        if sampled:
            batch = hindsight.sample(8)
            stored, relabelled = source.get(batch.id), 0
            assert np.allclose(batch.probability, stored.probability)
            assert np.allclose(batch.weight, stored.weight, atol=1e-3)  # beta has moved on
            if kind is rk.PrioritizedReplayBuffer:
                hindsight.update_priorities(batch.id, 0.1 + rng.random(8))
            owners, batch.id = np.divmod(batch.id, 2**44)
            for index, owner in enumerate(owners):
                relabelled += check_row(batch[index], twins[owner], buffers[owner], hindsight)
            assert relabelled == 6


def test_a_share_holds_on_average_for_batches_of_one():
    hindsight = rk.Hindsight(walk(rk.ReplayBuffer(9), [1, 2]), sparse, share=0.3, seed=0)
    assert 250 < sum(goals(hindsight.sample(1))[0] == 2 for _ in range(1000)) < 350
    hindsight.share = 0
    assert (goals(hindsight.sample(50)) == -1).all()


def test_a_termination_function_that_answers_once_is_asked_for_each_step():
    def as_in_a_maze(achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)

    def sample(function):
        buffer = walk(rk.ReplayBuffer(9, n_step=2, seed=0), range(6))
        return rk.Hindsight(buffer, sparse, compute_terminated=function, seed=0).sample(40)

    assert same_batches(sample(as_in_a_maze), sample(reached))
    assert sample(as_in_a_maze).terminated.any()


def test_copies_draw_alike_until_they_are_reseeded():
    hindsight = rk.Hindsight(walk(rk.ReplayBuffer(99), range(50)), sparse)
    hindsight.sample(3)
    copies = [copy.deepcopy(hindsight), pickle.loads(pickle.dumps(hindsight)), hindsight]
    first, *others = (each.sample(20) for each in copies)
    assert all(same_batches(first, other) for other in others)
    hindsight.reseed(1)
    assert not same_batches(hindsight.sample(20), copies[0].sample(20))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"compute_reward": lambda a, d, _: -np.linalg.norm(a - d)}, "compute_reward must take b"),
        ({"compute_reward": lambda a, d, _: 0 if a == d else -1}, "compute_reward must take b"),
        ({"compute_reward": lambda a, d, _: float(a - d)}, "compute_reward must take b"),
        ({"compute_reward": lambda a, d, _: np.nan * a}, "compute_reward holds nan"),
        ({"compute_reward": lambda a, d, _: None}, "compute_reward must hold real"),
        ({"compute_reward": 3}, "compute_reward must be a function"),
        ({"compute_terminated": lambda a, d, _: [True]}, "compute_terminated has shape"),
        ({"compute_terminated": lambda a, d, _: a + 0.5}, "compute_terminated holds"),
        ({"compute_terminated": True}, "compute_terminated must be a function"),
        ({"strategy": "random"}, "strategy"),
        ({"share": 4}, "share"),
        ({"seed": -1}, "seed"),
        ({"buffer": rk.ObjectBuffer(3)}, "ObjectBuffer"),
        ({"buffer": rk.ReplayBuffer(3)}, "empty"),
    ],
)
def test_bad_input_is_named_and_changes_no_step(options, cause):
    buffer = walk(rk.ReplayBuffer(9), range(5))
    before = buffer[:]
    with pytest.raises(ValueError, match=cause):
        rk.Hindsight(**{"buffer": buffer, "compute_reward": sparse} | options).sample(10)
    assert same_batches(buffer[:], before)


@pytest.mark.parametrize(
    ("obs", "cause"),
    [
        (np.zeros(3), "achieved_goal and the key desired_goal"),
        ({"achieved_goal": 1, "goal": 1}, r"key desired_goal.*\['achieved_goal', 'goal'\]"),
        ({"achieved_goal": np.zeros(2), "desired_goal": np.zeros(3)}, "one shape"),
    ],
)
def test_observations_without_goals_are_refused_as_soon_as_they_are_known(obs, cause):
    buffer = rk.ReplayBuffer(3, None, spaces.Discrete(2))
    early = rk.Hindsight(buffer, sparse)
    buffer.add(obs, 0, 0, obs, False)
    for call in (lambda: early.sample(1)), (lambda: rk.Hindsight(buffer, sparse)):
        with pytest.raises(ValueError, match=cause):
            call()


def test_priorities_need_a_prioritized_buffer():
    with pytest.raises(ValueError, match="prioritized"):
        rk.Hindsight(walk(rk.ReplayBuffer(9), range(5)), sparse).update_priorities([0], [1])
