"""A replay buffer in shards on Ray actors, and Ape-X-style training on it."""

from replaykit._optional import require

require("ray", "ray")

from replaykit._ray import connect  # noqa: E402
from replaykit.distributed.buffer import ShardedReplayBuffer  # noqa: E402
from replaykit.distributed.writer import Writer  # noqa: E402

__all__ = ["ShardedReplayBuffer", "Writer", "connect"]
