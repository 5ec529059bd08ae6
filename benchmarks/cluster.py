"""What a transition costs a sharded buffer, in bytes and CPU time: the inputs of a capacity plan.

The parts run in one process, so Ray's own transport is not counted.
"""

import pickle
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import tyro

from benchmarks.measure import print_table
from replaykit import PrioritizedReplayBuffer
from replaykit.agents import DQN
from replaykit.agents.evaluate import play
from replaykit.agents.player import Player
from replaykit.agents.torch_state import fast_torch
from replaykit.distributed.shard import Shard
from replaykit.distributed.writer import Link, Writer

PARCEL, DRAW, DRAWS = 512, 512, 10


@dataclass
class Options:
    games: tuple[str, ...] = ("Pong", "MsPacman")
    parcels: int = 40


class Packer(Writer):
    def parcel(self) -> bytes:
        """What `flush` would hand to Ray."""
        self._pack()
        return pickle.dumps(self._outbox.pop()[1], 5)


def measure(game: str, parcels: int) -> list[float]:
    seconds, sizes = Counter(), Counter()

    @contextmanager
    def timed(name):
        start = time.process_time()
        yield
        seconds[name] += time.process_time() - start

    # It is untrained, so it runs its network but plays at random.
    agent = DQN(f"ALE/{game}-v5", preset="quick")
    spaces = agent.observation_space, agent.action_space
    buffer = PrioritizedReplayBuffer(parcels * PARCEL, *spaces, n_step=3)
    shard = Shard(buffer, (0, 1), 0, None, 0)
    writer = Packer(Link(PrioritizedReplayBuffer(1, *spaces), [shard], None, 2 * PARCEL))
    moves = play(player := Player(agent.env), agent, seed=0, deterministic=False)
    for _ in range(parcels):
        with timed("collect"):
            while len(writer) < PARCEL:
                actions, step = next(moves)
                player.store(writer, step, actions)
            data = writer.parcel()
        sizes["parcel"] += len(data)
        with timed("insert"):
            shard.insert(pickle.loads(data))
    memory = shard.status().nbytes  # before draws add their output arrays, a fixed cost
    for _ in range(DRAWS):
        with timed("draw"):
            data = pickle.dumps(shard.draw(shard.life, DRAW), 5)
        sizes["reply"] += len(data)
        with timed("unpack"):
            pickle.loads(data).unpack()
    steps, drawn = len(shard.buffer), DRAW * DRAWS
    return [
        *(memory / steps, len(pickle.dumps(shard.buffer, 5)) / steps),
        *(sizes["parcel"] / steps, sizes["reply"] / drawn),
        *(steps / seconds["collect"], steps / seconds["insert"]),
        *(drawn / seconds["draw"], drawn / seconds["unpack"]),
    ]


def main(options: Options) -> None:
    with fast_torch(1):
        measure(options.games[0], 1)  # loads the kernels
        columns = [measure(game, options.parcels) for game in options.games]
    names = [
        *(f"Bytes a step: {x}" for x in ("in memory", "saved", "to a shard", "to the learner")),
        *(f"Steps a CPU-second: {x}" for x in ("collected", "inserted", "drawn", "unpacked")),
    ]
    rounded = ([float(f"{x:.2g}") for x in column] for column in columns)
    print_table("A sharded buffer", ["", *options.games], zip(names, *rounded, strict=True))


if __name__ == "__main__":
    main(tyro.cli(Options))
