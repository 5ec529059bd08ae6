"""The `residual` network's sparse kernels beside torch's, on the same weights and pictures."""

import functools

import numba
import numpy as np
import torch
import tyro

from benchmarks.measure import print_table, race
from replaykit.agents import DQN, load_agent
from replaykit.agents.networks.cpu_kernels import sparse
from replaykit.agents.networks.cpu_kernels.pixels import shrink
from replaykit.agents.torch_state import fast_torch

_BATCH = 64


def _row(name: str, cnn: torch.nn.Module, images: torch.Tensor) -> list[object]:
    pixels, weights = shrink(images), list(cnn.convolutions.parameters())

    def ours() -> torch.Tensor:
        return sparse.residual(pixels, cnn.background, cnn.scale, *weights)

    def torchs() -> torch.Tensor:
        return cnn.convolutions(pixels.float().sub_(cnn.background).mul_(cnn.scale))

    def both_ways(forward):
        return torch.autograd.grad(forward().sum(), weights)

    torch.testing.assert_close(ours(), torchs(), rtol=1e-4, atol=1e-3)
    times = race({x.__name__: functools.partial(both_ways, x) for x in (torchs, ours)}, rounds=9)
    lit = 100 * (pixels != cnn.background).float().mean().item()
    return [name, lit, *(x / 1000 for x in times.values()), times["torchs"] / times["ours"]]


def _played(agent) -> torch.Tensor:
    """Pictures from the first thousand steps of the agent's play."""
    obs, seen = agent.env.reset(seed=0)[0], []
    for _ in range(1000):
        seen.append(obs := agent.env.step(agent.act(obs))[0])
    return torch.from_numpy(np.random.default_rng(0).permutation(np.concatenate(seen))[:_BATCH])


def main(runs: tuple[str, ...] = ()) -> None:
    """Time the agents of the run folders `runs`, or else an untrained one, and then noise."""
    agents = [load_agent(run, num_envs=1, device="cpu") for run in runs]
    rows = []
    numba.config.NUMBA_NUM_THREADS = 1  # as many as torch gets
    with fast_torch(1):
        for agent in agents or [DQN("ALE/Breakout-v5", preset="cpu", num_envs=1, device="cpu")]:
            images, (cnn,) = _played(agent), agent.network.encoder.parts
            if not cnn.calibrated:
                cnn.calibrate(images)
            rows.append(_row(agent.config.env, cnn, images))
            agent.close()
        rows.append(_row("Noise", cnn, torch.randint_like(images, 256)))
    header = ["Pictures", "Not background, %", "torch", "replaykit", "Ratio"]
    print_table(f"Milliseconds for {_BATCH} pictures, forwards and backwards", header, rows)


if __name__ == "__main__":
    tyro.cli(main)
