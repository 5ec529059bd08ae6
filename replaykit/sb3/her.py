"""`replaykit.Hindsight` behind the interface of SB3's `HerReplayBuffer`."""

import collections
import copy
import pickle
import warnings
from collections.abc import Iterable
from typing import Any, Self, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike
from stable_baselines3 import her as sb3
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from replaykit import buffers
from replaykit._files import StrPath
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.replay import Replay
from replaykit.buffers.sources.hindsight import Hindsight
from replaykit.sb3.replay import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.sb3.shapes import info_rows
from replaykit.schema import integer
from replaykit.schema.tree import Tree
from replaykit.snapshot.versions import State
from replaykit.wrappers.infos import Info, VectorInfo

Infos = collections.OrderedDict[int, Info]  # by the id of their step, oldest first

_SETTINGS = "n_sampled_goal", "her_ratio", "copy_info_dict", "compute_terminated"


class HerReplayBuffer(ReplayBuffer, sb3.HerReplayBuffer, kind="uniform hindsight"):
    """Hindsight replay with SB3's arguments: most sampled steps get a goal that was reached.

    Unlike SB3's class, it also samples episodes that are unfinished or partly overwritten, and it
    takes the options of `replaykit.sb3.ReplayBuffer`, such as `n_steps`. It draws by the same
    rule as SB3's class but not the very same batches.

    Args:
        env: The environments. The first one's `compute_reward` gives the rewards for new goals.
        n_sampled_goal: How many steps of a batch get a new goal for each that keeps its own.
        goal_selection_strategy: "future", "final" or "episode".
        copy_info_dict: Keep each step's info for `compute_reward`. Without it, the info that is
            passed holds only the declared `extras`.
        compute_terminated: Also ask the environment's `compute_terminated` whether a step ends
            its episode under the new goal. SB3 never does, and keeps the stored flag.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: Space,
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: sb3.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        compute_terminated: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(compute_terminated, bool):
            raise ValueError("compute_terminated must be True or False")
        if copy_info_dict and options.get("path") is not None:
            raise ValueError(
                "a folder cannot keep the infos of copy_info_dict: declare the values that "
                "compute_reward needs as extras"
            )
        if options.get("resident"):
            raise ValueError("resident=True cannot be, as goals are relabelled on the CPU")
        self.n_sampled_goal = integer("n_sampled_goal", n_sampled_goal, 0)
        self.her_ratio = 1 - 1 / (self.n_sampled_goal + 1)
        self.goal_selection_strategy = _strategy(goal_selection_strategy)
        self.copy_info_dict, self.compute_terminated = bool(copy_info_dict), compute_terminated
        self._infos: Infos = collections.OrderedDict()
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs,
            optimize_memory_usage, handle_timeout_termination, **options,
        )  # fmt: skip
        self.env = env

    # SB3's bookkeeping, worked out when it is asked for. Each has axes (row, env).

    @property
    def ep_start(self) -> np.ndarray:  # type: ignore[override]
        """The row of the first stored step of each step's episode."""
        return self._episode_table()[0]

    @property
    def ep_length(self) -> np.ndarray:  # type: ignore[override]
        """How many steps of each step's episode are stored, or 0 while it is unfinished."""
        return self._episode_table()[1]

    @property
    def infos(self) -> np.ndarray:  # type: ignore[override]
        """The info of each step, with `copy_info_dict`."""
        ids = self._ids(np.arange(self.buffer_size * self.n_envs))
        infos = np.array([self._infos.get(step, {}) for step in ids.tolist()], object)
        infos.flags.writeable = False
        return infos.reshape(self.buffer_size, self.n_envs)

    @property
    def _current_ep_start(self) -> np.ndarray:  # type: ignore[override]
        starts, lengths = self._episode_table()[:, self.pos - 1]
        return np.where((lengths == 0) & (len(self._buffer) > 0), starts, self.pos)

    def add(
        self,
        obs: Tree,
        next_obs: Tree,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: VectorInfo,
    ) -> None:
        """Store one step of every environment."""
        with self._reader.held():
            if self.copy_info_dict:  # first, so that an interrupt leaves no step without its info
                rows = copy.deepcopy(info_rows(infos, np.size(reward), None))
                self._keep_infos(enumerate(rows, self._reader.end))
            super().add(obs, next_obs, action, reward, done, infos)

    def merge(self, recorded: Replay | ReplayBuffer | StrPath) -> None:
        """Append recorded transitions, as `replaykit.sb3.ReplayBuffer.merge` does."""
        infos = []
        if self.copy_info_dict and isinstance(recorded, HerReplayBuffer):
            shift = self._reader.end - Reader(recorded.buffer).first
            infos = [(step + shift, info) for step, info in recorded.stored_infos().items()]
        super().merge(recorded)
        self._keep_infos(infos)

    def stored_infos(self) -> dict[int, Info]:
        """The infos that `copy_info_dict` has kept, by the ids of their steps in `.buffer`."""
        ids = range(self._reader.first, self._reader.end)
        return {step: info for step, info in self._infos.items() if step in ids}

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:  # type: ignore[override]
        """Draw `batch_size` transitions with NumPy's global generator, normalized by `env`."""
        return DictReplayBufferSamples(*self._draw(batch_size, env)[0])

    def truncate_last_trajectory(self) -> None:
        """End the unfinished episodes as if at a time limit, since they will not go on."""
        if self._reader.open_steps():
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. To go on with it "
                "instead, load the buffer with truncate_last_traj=False.",
                stacklevel=2,
            )
            self._cut_open_episodes()

    def _draw(
        self, batch_size: int, env: VecNormalize | None
    ) -> tuple[list[Tree], np.ndarray, np.ndarray]:
        if self.env is None:
            raise ValueError("the buffer needs an environment to compute rewards: call set_env")
        with self._reader.held():
            hindsight = self._hindsight
            hindsight.prepare(self, self._infos, env)
            hindsight.reseed(int(np.random.randint(2**31)))
            batch = hindsight.sample(batch_size)
        discount = None if self.n_steps == 1 else batch.discount
        return self._tensors(batch, batch.reward, discount, env), batch.weight, batch.id

    def _keep_infos(self, infos: Iterable[tuple[int, Info]]) -> None:
        self._infos.update(infos)
        first = self._reader.first
        while self._infos and next(iter(self._infos)) < first:
            self._infos.popitem(last=False)

    def _episode_table(self) -> np.ndarray:
        with self._reader.held():
            ids, starts, ends = self._reader.episodes()
            starts, ends = np.sort(starts), np.sort(ends)  # in the order of `ids`
            first, count, head = self._reader.window()
            is_open = np.isin(ids[ends - 1], self._reader.open_steps())
        slots, lengths = (ids - first + head) % max(count, 1), ends - starts
        table = np.zeros((2, self.buffer_size * self.n_envs), np.int64)
        table[:, slots] = np.repeat([slots[starts] // self.n_envs, lengths * ~is_open], lengths, 1)
        table.flags.writeable = False
        return table.reshape(2, self.buffer_size, self.n_envs)

    def _new_buffer(self, *arguments: Any, **options: Any) -> buffers.ReplayBuffer:
        buffer = super()._new_buffer(*arguments, **options)
        self._hindsight = _Relabeller(buffer)
        return buffer

    def _attributes(self) -> dict[str, object]:
        own = "env", "_hindsight", "_infos"
        return {name: x for name, x in super()._attributes().items() if name not in own}

    def _contents(self) -> State:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        settings["strategy"] = _strategy(self.goal_selection_strategy).name
        # Infos may hold anything. As bytes they run no code in `replaykit.load`, which skips them.
        settings["infos"] = pickle.dumps(self.stored_infos())
        return super()._contents() | {"hindsight": settings}

    @classmethod
    def from_contents(cls, buffer: buffers.ReplayBuffer, contents: State) -> Self:
        adapter, settings = super().from_contents(buffer, contents), contents["hindsight"]
        vars(adapter).update(
            {name: settings[name] for name in _SETTINGS},
            env=None,
            _hindsight=_Relabeller(buffer),
            goal_selection_strategy=_strategy(settings["strategy"]),
            _infos=collections.OrderedDict(pickle.loads(settings["infos"])),
        )
        return adapter


class PrioritizedHerReplayBuffer(
    HerReplayBuffer, PrioritizedReplayBuffer, kind="prioritized hindsight"
):
    """What `HerReplayBuffer` becomes in `PrioritizedDQN`, `PrioritizedSAC` and `PrioritizedTD3`."""

    sample = PrioritizedReplayBuffer.sample  # type: ignore[assignment]


class _Relabeller(Hindsight):
    """Calls an SB3 environment's methods as SB3 does: with its shapes, and a list of infos."""

    def __init__(self, buffer: buffers.ReplayBuffer) -> None:
        super().__init__(buffer, self._reward)

    def prepare(
        self, adapter: HerReplayBuffer, infos: Infos, normalizer: VecNormalize | None
    ) -> None:
        """Take the settings afresh, since programs change them between batches."""
        self._env, self._shape = (
            cast(VecEnv, adapter.env),
            cast(dict, adapter.obs_shape)["achieved_goal"],
        )
        self._infos = infos
        self.share = adapter.her_ratio
        self.strategy = _strategy(adapter.goal_selection_strategy).name.lower()
        self.compute_terminated = self._terminated if adapter.compute_terminated else None
        self.transform_reward = None if normalizer is None else normalizer.normalize_reward

    def info(self, extras: dict[str, Tree], ids: np.ndarray) -> np.ndarray:
        infos = [{name: x[row] for name, x in extras.items()} for row in range(len(ids))]
        if self._infos:
            for info, step in zip(infos, ids.tolist(), strict=True):
                info.update(self._infos.get(step, {}))
        return np.array(infos, object)

    def _reward(self, *arguments: Tree) -> Tree:
        return self._call("compute_reward", *arguments)

    def _terminated(self, *arguments: Tree) -> Tree:
        return self._call("compute_terminated", *arguments)

    def _call(self, method: str, achieved: Tree, desired: Tree, infos: np.ndarray) -> Tree:
        shape = (*np.shape(infos), *self._shape)
        goals = np.reshape(achieved, shape), np.reshape(desired, shape)
        return self._env.env_method(method, *goals, infos, indices=[0])[0]


def _strategy(value: sb3.GoalSelectionStrategy | str) -> sb3.GoalSelectionStrategy:
    name = value.name if isinstance(value, sb3.GoalSelectionStrategy) else str(value).upper()
    if name not in sb3.GoalSelectionStrategy.__members__:
        raise ValueError(
            f'goal_selection_strategy must be "future", "final" or "episode", got {value!r}'
        )
    return sb3.GoalSelectionStrategy[name]
