"""Known episodes, written in each layout that `convert` reads, and what must come back.

A writer takes a path, the episodes, and `spoil`, which it applies to its flags or its offsets.
"""

import collections
import dataclasses
import pickle

import h5py
import numpy as np
import zarr

from tests.io.helpers import assert_same


def walks(seed, lengths=None):
    """Episodes that drift in small steps from random starts, and end in either way."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(8, 16, 12) if lengths is None else lengths
    return [
        {
            "obs": (rng.normal(size=5) + rng.normal(0, 0.02, (steps + 1, 5)).cumsum(0)).astype(
                "f4"
            ),
            "action": rng.normal(size=(steps, 2)).astype("f4"),
            "reward": rng.normal(size=steps).astype("f4"),
            "ended": index % 3 != 1,
        }
        for index, steps in enumerate(lengths)
    ]


def steps_of(episode):
    last = np.arange(len(episode["action"])) == len(episode["action"]) - 1
    return {
        "obs": episode["obs"][:-1],
        "action": episode["action"],
        "reward": episode["reward"],
        "next_obs": episode["obs"][1:],
        "terminated": last & episode["ended"],
        "truncated": last & (not episode["ended"]),
        "done": last,
        "first": last[::-1],
    }


def rows_of(episode):
    """With a row for the reset, as Dreamer keeps them."""
    row = np.arange(len(episode["obs"]))
    action, zero = episode["action"], np.zeros((1, 2), "f4")
    return {
        "obs": episode["obs"],
        "led": np.concatenate([zero, action]),
        "taken": np.concatenate([action, zero]),
        "reward": np.append(np.float32(0), episode["reward"]),
        "first": row == 0,
        "last": row == row[-1],
        "terminal": (row == row[-1]) & episode["ended"],
    }


def joined(episodes, split=steps_of):
    parts = [*map(split, episodes)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def named(arrays, spoil, **names):
    """`arrays` under new names, with their flags spoiled."""
    chosen = {new: arrays[old] for new, old in names.items()}
    return {name: spoil(x) if x.dtype == bool else x for name, x in chosen.items()}


def npz(path, arrays):
    with open(path, "wb") as file:
        np.savez(file, **arrays)
    return path


def hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


def pickled(path, value):
    path.write_bytes(pickle.dumps(value))
    return path


def zarr_store(path, arrays, version=2, zipped=False):
    with (
        zarr.storage.ZipStore(path, mode="w") if zipped else zarr.storage.LocalStore(path) as store
    ):
        group = zarr.create_group(store, zarr_format=version)
        for name, array in arrays.items():
            group.create_array(name, data=array, chunks=(50, *array.shape[1:]))
    return path


@dataclasses.dataclass(frozen=True)
class Layout:
    """`final`, `rewards` and `endings` say which of these it can carry."""

    write: object
    final: bool = True
    rewards: bool = True
    endings: bool = True

    def expected(self, episode):
        steps = steps_of(episode | ({} if self.endings else {"ended": False}))
        del steps["done"], steps["first"]
        if not self.rewards:
            steps["reward"] = np.zeros_like(steps["reward"])
        if not self.final and self.rewards and steps["truncated"][-1]:
            return {k: x[1:] if k == "truncated" else x[:-1] for k, x in steps.items()}
        if not self.final:
            steps["next_obs"] = np.concatenate([steps["next_obs"][:-1], steps["obs"][-1:]])
        return steps

    def assert_read(self, buffer, episodes):
        assert len(buffer.episodes()) == len(episodes)
        for got, episode in zip(buffer.episodes(), episodes, strict=True):
            for name, expected in self.expected(episode).items():
                value = getattr(got, name)
                assert_same(value["state"] if isinstance(value, dict) else value, expected)


LAYOUTS = {}
D4RL = {"observations": "obs", "actions": "action", "rewards": "reward"}
BOTH = {"terminals": "terminated", "timeouts": "truncated"}


def layout(**carries):
    return lambda write: LAYOUTS.setdefault(write.__name__, Layout(write, **carries)).write


@layout()
def d4rl(path, episodes, spoil):
    return hdf5(path, named(joined(episodes), spoil, **D4RL, **BOTH, next_observations="next_obs"))


@layout(final=False)
def npy_files(path, episodes, spoil):
    path.mkdir()
    for name, array in named(joined(episodes), spoil, **D4RL, **BOTH).items():
        np.save(path / name, array)
    return path


@layout()
def final_observations(path, episodes, spoil):
    obs = np.concatenate([episode["obs"] for episode in episodes])
    return npz(path, named(joined(episodes), spoil, **D4RL, **BOTH) | {"observations": obs})


@layout(final=False)
def d3rlpy_1(path, episodes, spoil):
    arrays = joined(episodes)
    arrays["terminated"] |= np.roll(arrays["terminated"], -1)
    return hdf5(
        path, named(arrays, spoil, **D4RL, terminals="terminated", episode_terminals="done")
    )


@layout(final=False)
def d3rlpy_2(path, episodes, spoil):
    arrays = {"columns": ["observations", "actions", "rewards"], "num_episodes": len(episodes)}
    for index, episode in enumerate(episodes):
        steps = steps_of(episode | {"reward": episode["reward"][:, None]})
        arrays |= {f"{new}_{index}": steps[old] for new, old in D4RL.items()}
        arrays[f"terminated_{index}"] = episode["ended"]
    return hdf5(path, arrays)


def demos(episodes, spoil, **names):
    return {
        f"data/demo_{index}/{name}": array
        for index, episode in enumerate(episodes)
        for name, array in named(steps_of(episode), spoil, actions="action", **names).items()
    }


@layout()
def robomimic(path, episodes, spoil):
    names = {"obs/state": "obs", "next_obs/state": "next_obs", "states": "obs"}
    arrays = demos(episodes, spoil, rewards="reward", dones="terminated", **names)
    for name, dones in arrays.items():
        if name.endswith("dones") and dones[-1] and not dones[0]:
            arrays[name] = np.isin(np.arange(-len(dones), 0), [-6, -2, -1]).astype(int)
    return hdf5(path, arrays | {"mask/train": [b"demo_0"]})


@layout(final=False, rewards=False, endings=False)
def isaac_lab(path, episodes, spoil):
    return hdf5(path, demos(episodes, spoil, **{"obs/state": "obs", "obs/actions": "action"}))


def ends_of(episodes, spoil):
    return np.flatnonzero(spoil(joined(episodes)["done"])) + 1


@layout(final=False, rewards=False, endings=False)
def diffusion_policy(path, episodes, spoil, **options):
    arrays = named(joined(episodes), spoil, **{"data/state": "obs", "data/action": "action"})
    return zarr_store(path, arrays | {"meta/episode_ends": ends_of(episodes, spoil)}, **options)


@layout(final=False, rewards=False, endings=False)
def zipped_zarr_3(path, episodes, spoil):
    return diffusion_policy(path, episodes, spoil, version=3, zipped=True)


@layout()
def imitation(path, episodes, spoil):
    return npz(
        path,
        named(joined(episodes), spoil, acts="action", rews="reward")
        | {
            "obs": joined(episodes, rows_of)["obs"],
            "indices": ends_of(episodes, spoil)[:-1],
            "terminal": [episode["ended"] for episode in episodes],
            "infos": np.array([{}] * len(joined(episodes)["done"])),
        },
    )


@layout(final=False, endings=False)
def stable_baselines_2(path, episodes, spoil):
    names = {"obs": "obs", "actions": "action", "rewards": "reward", "episode_starts": "first"}
    returns = [episode["reward"].sum() for episode in episodes]
    return npz(path, named(joined(episodes), spoil, **names) | {"episode_returns": returns})


@layout()
def paths(path, episodes, spoil):
    names = {"observation": "obs", "next_observation": "next_obs", "terminal": "terminated"}
    names |= {"action": "action", "reward": "reward"}
    return pickled(path, [named(steps_of(episode), spoil, **names) for episode in episodes])


@layout(rewards=False, endings=False)
def pickled_demonstrations(path, episodes, spoil):
    return pickled(path, [{"obs": list(x["obs"]), "acts": x["action"]} for x in episodes])


@layout()
def a_file_each(path, episodes, spoil):
    path.mkdir()
    for index, episode in enumerate(episodes):
        arrays = named(steps_of(episode), spoil, **D4RL, **BOTH) | {"observations": episode["obs"]}
        (hdf5 if index % 2 else npz)(path / f"e{index}.{'h5' if index % 2 else 'npz'}", arrays)
    return path


@layout()
def drq(path, episodes, spoil):
    path.mkdir()
    for index, rows in enumerate(map(rows_of, episodes)):
        arrays = named(rows, spoil, observation="obs", action="led", reward="reward")
        discount = 1 - spoil(rows["terminal"]).astype("f4")[:, None]
        npz(path / f"20210101T000000_{index}_9.npz", arrays | {"discount": discount})
    return path


MARKS = {"is_first": "first", "is_last": "last", "is_terminal": "terminal", "reward": "reward"}


@layout()
def dreamer_2(path, episodes, spoil):
    arrays = named(joined(episodes, rows_of), spoil, image="obs", action="led", **MARKS)
    return npz(path, arrays | {"discount": 1.0 - arrays["is_terminal"]})


@layout()
def dreamer_3(path, episodes, spoil):
    arrays = named(joined(episodes, rows_of), spoil, state="obs", action="taken", **MARKS)
    path.mkdir()
    for start in range(0, count := len(arrays["reward"]), 7):
        own, following = (f"id{(count - x) * 7919 % 1009}" for x in (start, start + 7))
        chunk = {name: array[start : start + 7] for name, array in arrays.items()}
        npz(path / f"20240101T000000F0-{own}-{following}-{len(chunk['reward'])}.npz", chunk)
    return path


@layout(rewards=False, endings=False)
def ogbench(path, episodes, spoil):
    names = {"observations": "obs", "actions": "taken", "terminals": "last", "qpos": "obs"}
    return npz(path, named(joined(episodes, rows_of), spoil, **names))


def tianshou_rows(episodes, spoil):
    names = {"obs": "obs", "act": "action", "rew": "reward", "obs_next": "next_obs"}
    names |= {flag: flag for flag in ("terminated", "truncated", "done")}
    return {f"_meta/{k}": x for k, x in named(joined(episodes), spoil, **names).items()}


@layout()
def tianshou(path, episodes, spoil):
    size = len((arrays := tianshou_rows(episodes, spoil))["_meta/rew"])
    padded = {name: np.concatenate([x, np.zeros_like(x)]) for name, x in arrays.items()}
    return hdf5(path, padded, _size=size, _index=size)


@layout()
def full_tianshou(path, episodes, spoil):
    size = len((arrays := tianshou_rows(episodes, spoil))["_meta/rew"])
    rolled = {name: np.roll(x, 21, axis=0) for name, x in arrays.items()}
    return hdf5(path, rolled, _size=size, _insertion_idx=21)


@layout()
def torchrl(path, episodes, spoil):
    steps = {k: x[:, None] if x.ndim == 1 else x for k, x in joined(episodes).items()}
    flags = {flag: flag for flag in ("terminated", "truncated", "done")}
    after = named(steps, spoil, observation="next_obs", reward="reward", **flags)
    before = {flag: np.zeros_like(steps[flag]) for flag in flags}
    return pickled(
        path, before | named(steps, spoil, observation="obs", action="action") | {"next": after}
    )


class Memory:
    def __init__(self, steps):
        self.capacity, self.steps = 500, collections.deque(steps, 500)


@layout()
def memory_class(path, episodes, spoil):
    names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
    columns = named(joined(episodes), spoil, **{name: name for name in names})
    steps = zip(*columns.values(), strict=True)
    return pickled(path, Memory(dict(zip(names, step, strict=True)) for step in steps))


@layout()
def generator(path, episodes, spoil):
    names = {"action": "action", "reward": "reward", "terminated": "terminated"}
    return (named(steps_of(x), spoil, **names) | {"obs": x["obs"]} for x in episodes)


@layout(final=False, endings=False)
def list_of_episodes(path, episodes, spoil):
    return [named(steps_of(episode), spoil, **D4RL) for episode in episodes]
