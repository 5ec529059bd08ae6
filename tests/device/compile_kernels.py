"""Build, for a GPU that need not be here, every kernel with the arguments that it really gets.

Run as a program, without Triton's interpreter. Each launch is turned into a compilation, so
Triton specializes the kernels just as it would on a GPU. It prints one line of JSON a build.
"""

import collections
import json
import sys
import types

import numpy as np
import torch
import triton
from gymnasium import spaces
from triton.backends.compiler import GPUTarget

import replaykit as rk
from replaykit.device import resident, support

ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8)
MIXED = spaces.Dict(joints=spaces.Box(-1, 1, (700,)), touch=spaces.MultiBinary(1))


def compile_instead_of_launching():
    """Returns a dict that fills with the built kernels."""
    built, run = {}, triton.JITFunction.run

    def build(kernel, *arguments, grid, warmup, **options):
        code = run(kernel, *arguments, grid=grid, warmup=True, **options)
        built[code.hash] = code

        def launch_again(*later):
            suited = run(kernel, *later, grid=grid, warmup=True, **options)
            assert suited.hash == code.hash, f"{code.name} got arguments that do not suit its build"

        return collections.defaultdict(lambda: launch_again)

    triton.JITFunction.run = build
    support.triton_obstacle = lambda device: None
    # Nothing runs, so there is nothing to compare.
    resident.ResidentPath._check = resident.ResidentPath._check_draws = lambda self: None
    return built


def aim_at(capability):
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )


def use(buffer):
    obs = buffer.observation_space.sample()
    buffer.add(obs, 0, 0.0, obs, False)
    follower = buffer.on("cpu", resident=True)
    for count in (1, 256):  # Triton would make a constant of 1, unless it is told not to
        batch = follower.sample(count)
        if buffer.prioritized:
            follower.update_priorities(batch.id, torch.ones(count))
            follower.update_priorities(batch.id[1:], batch.probability[1:])  # not aligned
            follower.update_priorities(batch.id, torch.tensor(1.0))
        follower.get([0] * count)


if __name__ == "__main__":
    built = compile_instead_of_launching()
    for capability in map(int, sys.argv[1:]):
        aim_at(capability)
        use(rk.PrioritizedReplayBuffer(2**20, ATARI, spaces.Discrete(4), n_step=3))
        use(rk.ReplayBuffer(100, MIXED, spaces.Discrete(4), extras={"seen": False}))
    for kernel in built.values():
        found = {"name": kernel.name, "capability": kernel.metadata.target.arch}
        print(json.dumps(found | {"bytes": len(kernel.asm["cubin"]), "ptx": kernel.asm["ptx"]}))
