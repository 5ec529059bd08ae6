"""How many trials run at once, and which share of the cores and GPUs each of them gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from replaykit._optional import require
from replaykit.agents.config import AgentConfig
from replaykit.agents.presets import usable_cores


class Machine(NamedTuple):
    cores: int
    gpus: int


def this_machine() -> Machine:
    return Machine(usable_cores(), torch.cuda.device_count())


def ray_machines() -> list[Machine]:
    """The living nodes of the connected Ray that can run anything."""
    nodes = [node["Resources"] for node in require("ray", "ray").nodes() if node["Alive"]]
    return [Machine(int(x["CPU"]), int(x.get("GPU", 0))) for x in nodes if x.get("CPU", 0) >= 1]


@dataclass(frozen=True)
class Share:
    """What each of `at_once` trials may use. `gpus` is 0, 1, or a fraction of one."""

    at_once: int
    cores: int
    gpus: float

    def fit(self, config: AgentConfig) -> AgentConfig:
        """`config` with no more emulator threads than its cores, which changes only its speed."""
        room = max(1, self.cores - _cores_beside_emulators(config))
        crowded = self.at_once > 1 and config.env_threads > room
        return config.replace(env_threads=room) if crowded else config


def share_out(
    machines: Sequence[Machine],
    config: AgentConfig,
    *,
    has_pictures: bool,
    trials: int,
    workers: int | None = None,
) -> Share:
    """Give each trial a device and cores of its own, unless `workers` asks for more trials."""
    with_gpus = [machine for machine in machines if machine.gpus]
    takes_gpu = config.device == "auto" and has_pictures and bool(with_gpus)
    takes_gpu |= config.device.startswith("cuda")
    emulators = (config.env_threads or config.threads) if has_pictures else 0
    wanted = max(config.threads, _cores_beside_emulators(config) + emulators)
    # A cluster that starts its nodes on demand may have none yet.
    usable = (with_gpus if takes_gpu else machines) or [Machine(1, 1)]
    if takes_gpu:
        places = [max(1, min(x.gpus, x.cores // config.threads)) for x in usable]
    else:
        places = [max(1, x.cores // wanted) for x in usable]
    is_one_device = config.device not in ("auto", "cpu", "cuda")  # as "cuda:1" and "mps" are
    # With all trials at once, none could learn from another.
    at_once = workers or (1 if is_one_device else max(1, min(sum(places), trials // 4)))
    crowding = math.ceil(at_once / sum(places))
    room = min(x.cores // min(n * crowding, at_once) for x, n in zip(usable, places, strict=True))
    on_each_gpu = math.ceil(at_once / sum(x.gpus for x in usable)) if takes_gpu else math.inf
    return Share(at_once, max(1, min(wanted, room)), 1 / on_each_gpu)


def _cores_beside_emulators(config: AgentConfig) -> int:
    """An agent that learns while it plays keeps its own threads busy all the time."""
    return config.threads if getattr(config, "overlap", False) else 0
