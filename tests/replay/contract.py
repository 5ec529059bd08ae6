"""What every replay must do. Each `Case` pairs one with plain lists of the steps that it holds."""

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.stats import chisquare

import replaykit as rk
from replaykit.schema.batch import map_batch
from replaykit.schema.tree import on_host, take_rows
from tests.twin import Screen, Twin, identical

GOAL = spaces.Box(-1e6, 1e6, (1,))
SPACES = (
    spaces.Dict(
        achieved_goal=GOAL, desired_goal=GOAL, eye=spaces.Box(0, 255, (2, 12, 12), np.uint8)
    ),
    spaces.Discrete(10**6),
)
OPTIONS = {"extras": {"mark": np.int64(0)}, "gamma": 0.5}
OFFSETS = {"obs/eye": [-1, 0], "action": range(3), "extras": [0], "terminated": [2]}
NO_GOAL = np.float32([-1])


def refusals():
    """The manual's table: for each kind of part, the calls that it refuses."""
    page = (Path(__file__).parents[2] / "docs/replays.md").read_text("utf-8")
    rows = re.findall(
        r"^\| (.*?) \| (`.*?) \|", page.split("## What is refused")[1].split("##")[0], re.M
    )
    return {part.strip("`"): re.findall("`(.*?)`", calls) for part, calls in rows}


REFUSALS = refusals()


def reward(achieved, desired, info):
    return (achieved == desired)[:, 0] * 64.0


class Steps:
    """One ring's twin. A step's action is a number that no other step has."""

    def __init__(self, targets, capacity, serial, count=45):
        self.twin, self.priorities = Twin(capacity), None
        self.shards = {}  # by action, in a cluster
        rng = np.random.default_rng(serial)
        screens = [Screen(rng, size=(12, 12), depth=2) for _ in range(2)]
        places = [0, 500]
        for action in range(serial, serial + count):
            stream = int(rng.integers(2))
            obs = self._observe(serial + places[stream], screens[stream].obs)
            places[stream] += 1
            next_obs = self._observe(serial + places[stream], screens[stream].step())
            ended, cut = rng.random() < 0.07, rng.random() < 0.05
            step = obs, np.int64(action), float(rng.integers(8)), next_obs, ended, cut
            for target in (self.twin, *targets):
                target.add(*step, stream=stream, extras={"mark": np.int64(action)})

    def _observe(self, place, eye):
        return {"achieved_goal": np.float32([place]), "desired_goal": NO_GOAL, "eye": eye}

    def ranked(self):
        self.priorities = {int(step.action): 1.0 for step in self.twin.steps}
        return self

    def masses(self, ranked=True):
        priorities = self.priorities if ranked else None
        return {
            int(step.action): (priorities[step.action] + 1e-6) ** 0.6 if priorities else 1.0
            for step in self.twin.steps
        }

    chances = masses

    def rings(self):
        return [self]


@dataclasses.dataclass
class Mix:
    children: list
    shares: tuple | None = None

    def masses(self, ranked=True):
        return {k: v for child in self.children for k, v in child.masses(ranked).items()}

    def chances(self, ranked=True):
        shares = self.shares or [sum(child.masses(ranked).values()) for child in self.children]
        return {
            action: share * chance
            for share, child in zip(shares, self.children, strict=True)
            for action, chance in scaled(child.chances(ranked)).items()
        }

    def rings(self):
        return [ring for child in self.children for ring in child.rings()]


def scaled(chances):
    total = sum(chances.values())
    return {action: chance / total for action, chance in chances.items()}


@dataclasses.dataclass
class Case:
    replay: rk.Replay
    twin: Steps | Mix
    has: frozenset = frozenset()  # as the manual's table names them, and "device" and "whole"

    def around(self, replay, *has):
        return Case(replay, self.twin, self.has | set(has))


SERIALS = itertools.cycle(range(0, 900_000, 1000))


def plain():
    buffer = rk.ReplayBuffer(30, *SPACES, seed=1, **OPTIONS)
    return Case(buffer, Steps([buffer], 30, next(SERIALS)))


def mixture(case, shares):
    other = plain()
    if "Windows" in case.has:
        other = windows(other, partial="whole" not in case.has)
    replay = rk.Mixture([other.replay, case.replay], shares, seed=2)
    return Case(replay, Mix([other.twin, case.twin], shares), case.has)


def windows(case, partial=True):
    replay = rk.Windows(case.replay, OFFSETS, partial=partial)
    return case.around(replay, "Windows", *([] if partial else ["whole"]))


WRAPPERS = {
    "shares": lambda case: mixture(case, (0.25, 0.75)),
    "Mixture": lambda case: mixture(case, None),
    "Hindsight": lambda case: case.around(rk.Hindsight(case.replay, reward, seed=3), "Hindsight"),
    "Windows": windows,
    "whole": lambda case: windows(case, partial=False),
    "on": lambda case: case.around(case.replay.on("cpu"), "device"),
}


def is_refused(case, call):
    is_ranked = any(ring.priorities for ring in case.twin.rings())
    has = case.has | (set() if is_ranked else {"No priorities"})
    return any(call in calls for part, calls in REFUSALS.items() if part in has)


def check(case, *wrappers):
    """Wrap the case, and run every call on it. The table says which must be refused."""
    for name in wrappers:
        if is_refused(case, "Windows" if name == "whole" else name):
            with pytest.raises(TypeError, match=r"hindsight\.buffer"):
                WRAPPERS[name](case)
            return
        case = WRAPPERS[name](case)
    contract = Contract(case)
    calls = [name for name in vars(Contract) if name.startswith("check_")]
    for name in calls:
        call = name.removeprefix("check_").replace("whole_column", "column(name)")
        if is_refused(case, call):
            with pytest.raises(rk.Unsupported, match=r"use |take |pass |write with "):
                getattr(contract, name)()
        else:
            getattr(contract, name)()


class Contract:
    def __init__(self, case):
        self.replay, self.twin, self.has = case.replay, case.twin, case.has
        self.rings = {int(s.action): ring for ring in case.twin.rings() for s in ring.twin.steps}
        self.steps = {int(s.action): s for ring in case.twin.rings() for s in ring.twin.steps}
        self.drawable = sorted(
            x for x in self.steps if "whole" not in self.has or self.is_whole(x, 1, 2)
        )
        self.n_step, self.gamma = 1, 0.5
        batch = rk.concatenate([self.arrays(x) for x in self.replay.epoch(16)])
        self.ids = dict(zip(self.actions(batch), batch.id.tolist(), strict=True))

    # The twin's answers

    def run(self, action, across=False):
        """The stored steps of this one's episode, and its place among them."""
        step, ring = self.steps[action], self.rings[action].twin
        if across:
            stream = step.obs["achieved_goal"][0] % 1000 >= 500
            run = [x for x in ring.steps if (x.obs["achieved_goal"][0] % 1000 >= 500) == stream]
            shard = self.rings[action].shards.get
            run = [x for x in run if shard(x.action) == shard(action)]
        else:
            run = [x for x in ring.steps if x.episode == step.episode]
        return run, [x.id for x in run].index(step.id)

    def is_whole(self, action, before, after, across=False):
        run, place = self.run(action, across)
        return before <= place < len(run) - after

    def arrays(self, batch):
        assert isinstance(batch.id, torch.Tensor) == ("device" in self.has)
        return map_batch(on_host, batch)

    def actions(self, batch):
        return (batch.action[:, 0] if "Windows" in self.has else batch.action).tolist()

    def verify(self, batch):
        """Check every row against the twin, and return the rows' actions."""
        batch = self.arrays(batch)
        for row, action in enumerate(actions := self.actions(batch)):
            assert batch.id[row] == self.ids[action]
            (self.verify_window if "Windows" in self.has else self.verify_step)(batch[row], action)
        return actions

    def verify_step(self, row, action):
        run, place = self.run(action)
        window, goal = run[place : place + self.n_step], row.obs["desired_goal"]
        rewards = [step.reward for step in window]
        if goal != NO_GOAL:
            assert "Hindsight" in self.has
            assert goal in [step.next_obs["achieved_goal"] for step in run[place:]]
            rewards = [64.0 * (step.next_obs["achieved_goal"] == goal)[0] for step in window]
        first, last = window[0], window[-1]
        assert identical(row.obs, first.obs | {"desired_goal": goal})
        assert identical(row.next_obs, last.next_obs | {"desired_goal": goal})
        assert identical((row.extras, row.next_extras), (first.extras, last.extras))
        assert (row.terminated, row.truncated) == (last.terminated, last.truncated)
        assert row.reward == sum(self.gamma**k * x for k, x in enumerate(rewards))
        assert row.discount == (0 if last.terminated else self.gamma ** len(window))

    def verify_window(self, row, action):
        run, place = self.run(action)

        def at(name):
            assert row.mask[name].tolist() == [0 <= place + x < len(run) for x in OFFSETS[name]]
            return [run[np.clip(place + x, 0, len(run) - 1)] for x in OFFSETS[name]]

        assert identical(row.obs, {"eye": np.stack([x.obs["eye"] for x in at("obs/eye")])})
        assert row.action.tolist() == [x.action for x in at("action")]
        assert row.terminated.tolist() == [x.terminated for x in at("terminated")]
        assert identical(row.extras, {"mark": np.array([at("extras")[0].extras["mark"]])})
        assert row.reward is row.next_obs is row.truncated is row.discount is None

    def verify_sequences(self, batch, burn_in, across):
        batch = self.arrays(batch)
        for row, action in enumerate(actions := batch.action[:, burn_in].tolist()):
            run, place = self.run(action, across)
            for time, at in enumerate(range(place - burn_in, place - burn_in + batch.id.shape[1])):
                assert batch.mask[row, time] == (0 <= at < len(run))
                obs, next_obs = take_rows((batch.obs, batch.next_obs), (row, time))
                if batch.mask[row, time]:
                    step = run[at]
                    assert identical((obs, next_obs), (step.obs, step.next_obs))
                    assert batch.reward[row, time] == step.reward
                    assert batch.is_first[row, time] == (step.episode == step.id)
                    assert batch.id[row, time] == self.ids.get(step.action, batch.id[row, time])
                else:
                    assert batch.id[row, time] == -1 and not obs["eye"].any()
        return actions

    def verify_law(self, batch, actions, beta):
        chances, fair = (scaled(self.twin.chances(ranked)) for ranked in (True, False))
        batch, ratios = self.arrays(batch), np.array([fair[x] / chances[x] for x in actions])
        np.testing.assert_allclose(batch.probability, [chances[x] for x in actions], rtol=1e-9)
        np.testing.assert_allclose(batch.weight, (ratios / ratios.max()) ** (beta or 0), rtol=1e-4)

    def some(self):
        actions = self.drawable[::-3] + self.drawable[:2]
        return actions, np.array([self.ids[action] for action in actions])

    # One method for each call

    def check_about(self):
        replay = self.replay
        assert isinstance(replay, rk.Replay) and len(replay) == len(self.steps)
        assert (replay.observation_space, replay.action_space) == SPACES
        assert list(replay.extras) == ["mark"] and type(replay).__name__ in repr(replay)
        assert replay.prioritized == any(ring.priorities for ring in self.twin.rings())
        assert replay.is_ready(len(replay)) and not replay.is_ready(len(replay) + 1)

    def check_settings(self):
        assert (self.replay.n_step, self.replay.gamma) == (1, 0.5)
        self.replay.n_step, self.replay.gamma = self.n_step, self.gamma = 3, 0.25
        assert (self.replay.n_step, self.replay.gamma) == (3, 0.25)
        with pytest.raises(AttributeError, match="n_step"):
            self.replay.n_steps = 2
        with pytest.raises(ValueError, match="gamma"):
            self.replay.gamma = 2

    def check_beta(self):
        self.replay.beta = 0.7
        assert self.replay.beta == 0.7

    def check_update_priorities(self):
        actions, ids = self.some()
        values = [0.25 + action % 7 for action in actions]
        self.replay.update_priorities([*ids, -1], [*values, 99])
        for action, value in zip(actions, values, strict=True):
            if self.rings[action].priorities:
                self.rings[action].priorities[action] = value
        with pytest.raises(ValueError, match="priority"):
            self.replay.update_priorities(ids, [5.0] * (len(ids) - 1) + [-1])
        with pytest.raises(KeyError, match="never issued"):
            self.replay.update_priorities([*ids, ids[0] + 10**6], 5)

    def check_priorities(self):
        actions, ids = self.some()
        expected = [(self.rings[x].priorities or {x: 1})[x] for x in actions]
        assert self.replay.priorities(ids[None]).tolist() == [expected]

    def check_update(self):
        actions, ids = self.some()
        rewards = [action % 5 + 0.5 for action in actions]
        with pytest.raises(ValueError, match=r"finite|only follows"):
            self.replay.update(ids, reward=[*rewards[1:], np.nan])
        self.replay.update(
            [[*ids, -1]], reward=[[*rewards, np.nan]], extras={"mark": [[*actions[::-1], 0]]}
        )
        for action, value, mark in zip(actions, rewards, actions[::-1], strict=True):
            self.steps[action].reward, self.steps[action].extras["mark"] = value, np.int64(mark)

    def check_get(self):
        actions, ids = self.some()
        batch = self.replay.get(ids)
        assert self.verify(batch) == actions
        self.verify_law(batch, actions, self.replay.beta)
        assert self.replay.get(ids[0]).id.shape == () and len(self.replay.get([])) == 0
        with pytest.raises(KeyError, match="never issued"):
            self.replay.get([ids[0] + 10**6])

    def check_sample(self):
        beta, batch = self.replay.beta, self.replay.sample(24)
        self.verify_law(batch, self.verify(batch), beta)
        many = self.arrays(self.replay.sample(4000))
        drawn = self.actions(many)
        assert set(drawn) <= set(self.drawable)
        if "Hindsight" in self.has:
            assert (many.obs["desired_goal"] != NO_GOAL).mean() > 0.1
        if "whole" not in self.has:
            chances = scaled(self.twin.chances())
            counts = [drawn.count(action) for action in chances]
            assert chisquare(counts, 4000 * np.array([*chances.values()])).pvalue > 1e-7

    def check_distinct(self):
        assert len(set(self.verify(self.replay.sample(6, replace=False)))) == 6
        with pytest.raises(ValueError, match="distinct"):
            self.replay.sample(len(self.drawable) + 1, replace=False)

    def check_epoch(self):
        batches = list(self.replay.epoch(25))
        assert sorted(x for batch in batches for x in self.verify(batch)) == self.drawable
        assert {len(batch) for batch in batches[:-1]} <= {25} and (batches[0].weight == 1).all()

    def check_sample_sequences(self):
        for partial, across in (True, False), (False, False), (True, True):
            beta = self.replay.beta
            batch = self.replay.sample_sequences(
                4, 2, burn_in=1, partial=partial, across_episodes=across
            )
            self.verify_law(batch, self.verify_sequences(batch, 1, across), beta)
            assert (partial and not across) or batch.mask.all()

    def check_get_sequences(self):
        actions, ids = self.some()
        for across in False, True:
            batch = self.replay.get_sequences(ids[:4], 3, burn_in=2, across_episodes=across)
            assert self.verify_sequences(batch, 2, across) == actions[:4]

    def check_column(self):
        actions, ids = self.some()
        column, steps = self.replay.column, [self.steps[action] for action in actions]
        assert column("action", ids[None]).tolist() == [actions]
        assert column("reward", ids).tolist() == [step.reward for step in steps]
        assert identical(column("obs", ids, key="eye"), np.stack([x.obs["eye"] for x in steps]))
        assert identical(column("id", ids), ids) and column("action", ids[0]) == actions[0]
        episodes = [(id(self.rings[x]), self.steps[x].episode) for x in actions]
        found = column("episode", ids).tolist()
        assert [found.index(x) for x in found] == [episodes.index(x) for x in episodes]

    def check_whole_column(self):
        actions, ids = self.replay.column("action").tolist(), self.replay.column("id").tolist()
        assert actions == list(self.steps)
        assert dict(zip(actions, ids, strict=True)).items() >= self.ids.items()

    def check_reseed(self):
        def ids(seed):
            self.replay.reseed(seed)
            return next(self.replay.batches(20, prefetch=0)).id.tolist()

        assert ids(1) == ids(1) != ids(2)

    def check_batches(self):
        for batch in itertools.islice(self.replay.batches(3), 2):
            self.verify(batch)
        assert isinstance(next(self.replay.batches(3, device="cpu")).action, torch.Tensor)

    def check_narrow_ids(self):
        ids = self.some()[1]
        if max(self.ids.values()) < 2**31:
            return self.verify(self.replay.get(ids.astype(np.int32)))
        for call in self.replay.get, lambda ids: self.replay.column("id", ids):
            with pytest.raises(ValueError, match="int32"):
                call(ids.astype(np.int32))
