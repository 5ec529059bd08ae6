"""Process memory a transition after the ring has wrapped, game by game."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro

import replaykit as rk
from benchmarks import recordings
from benchmarks.measure import print_table, resident
from benchmarks.recordings import Recording

TEN_GAMES = [
    "pong", "breakout", "space_invaders", "ms_pacman", "seaquest",
    "enduro", "beam_rider", "qbert", "riverraid", "battle_zone",
]  # fmt: skip
_SHORT = 3000  # steps recorded of the other kinds of frame


def per_transition(data: Recording, capacity: int) -> float:
    """Growth of the process, with the ring filled one and a half times."""
    steps = data.loop(capacity * 3 // 2)
    rk.ReplayBuffer(1, data.observation_space, data.action_space).add(*next(steps))
    before = resident()
    buffer = rk.ReplayBuffer(capacity, data.observation_space, data.action_space)
    for step in steps:
        buffer.add(*step)
    return (resident() - before) / capacity


def _pendulum_pixels() -> Iterator[recordings.Step]:
    env = gym.make("Pendulum-v1", render_mode="rgb_array")
    env = gym.wrappers.ResizeObservation(gym.wrappers.AddRenderObservation(env), (84, 84))
    return recordings.play(gym.wrappers.FrameStackObservation(env, recordings.STACK))


def _noise() -> Recording:
    frames = np.random.default_rng(0).integers(256, size=(_SHORT + 4, 84, 84), dtype=np.uint8)
    steps = np.arange(_SHORT)
    return Recording(frames, steps, steps % 4, np.zeros(_SHORT), steps == _SHORT - 1, True)


def other_sources(played: Path | None) -> Iterator[tuple[str, Recording]]:
    def short(name, steps, stacked):
        return recordings.cached(name, lambda: recordings.collect(steps(), _SHORT, stacked))

    yield "noise, 4x84x84", _noise()
    for game in ("Pong", "MsPacman"):
        rgb = short(
            f"{game}-rgb", lambda g=game: recordings.play(gym.make(f"ale_py:ALE/{g}-v5")), False
        )
        yield f"{game}, raw 210x160x3", rgb
    yield "Pendulum rendered, 4x84x84x3", short("pendulum", _pendulum_pixels, True)
    if played:
        steps = (
            step
            for episode in rk.load(played).episodes()[::-1]
            if episode.terminated[-1]
            for step in zip(
                episode.obs, episode.action, episode.reward, episode.next_obs, episode.terminated,
                strict=True,
            )
        )  # fmt: skip
        yield "a trained agent's last games", recordings.collect(steps, recordings.STEPS, True)


def main(capacity: int = 100_000, wide: bool = False, played: Path | None = None) -> None:
    """`--wide` takes all 57 games and other kinds of frame; `--played` adds a run's buffer.pkl."""
    games = recordings.GAMES if wide else TEN_GAMES
    sizes = {game: per_transition(recordings.atari(game), capacity) for game in games}
    rows = [*sizes.items(), ("median", statistics.median(sizes.values()))]
    print_table(f"Random play, capacity {capacity:,}", ["game", "bytes a transition"], rows)
    if wide:
        print_table(
            f"Other frames, capacity {capacity // 2:,}",
            ["source", "bytes a transition", "bytes in one frame"],
            [
                (name, per_transition(data, capacity // 2), data.frames[0].nbytes)
                for name, data in other_sources(played)
            ],
        )


if __name__ == "__main__":
    tyro.cli(main)
