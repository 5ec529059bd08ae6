"""Train DQN on Pong for about five minutes, then show what the run left behind."""

import argparse
import shlex
import sys
import time
from pathlib import Path

from replaykit.cli import main as replaykit

GAME = "PongNoFrameskip-v4"  # no sticky actions
RECIPE = (
    f"train dqn --env {GAME} --preset quick --network residual --layer-norm "
    "--quantiles 16 --munchausen --alpha 0.2 --gamma 0.99 --temperature 0.01 "
    "--batch-size 32 --train-every 8 --learning-rate 5e-4 --target-every 100"
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=320_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("demo-%m%d-%H%M%S")))
    options = parser.parse_args()
    out = options.out
    if (out / "config.toml").exists():  # train would suggest flags that the demo does not have
        parser.error(f"{out} already holds a run: pass another --out")
    buffer, strip = out / "buffer.pkl", out / "strip.png"

    print(f"DQN learns Pong in {options.steps:,} steps. A game scores from -21 to 21.", flush=True)
    for command in (
        [*RECIPE.split(), "--steps", options.steps, "--seed", options.seed, "--out", out],
        ["show", buffer, "--index", "-1", "--out", strip],
        ["eval", out, "--episodes", "5"],
    ):
        if status := replaykit([str(word) for word in command]):
            return status

    program = shlex.quote(_program())
    print(
        f"\nLearning curve  {out / 'curve.png'}\nDebug strip     {strip}\n"
        f"Saved buffer    {buffer}\n\nA run of 600,000 steps, and its score over 30 games:\n"
        f"  {program} {RECIPE} --out runs/pong\n"
        f"  {program} eval runs/pong --episodes 30"
    )
    return 0


def _program() -> str:
    """The command as it can be typed here, whether or not its environment is active."""
    path = Path(sys.executable).with_name("replaykit")
    if not path.exists():
        return "replaykit"
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


if __name__ == "__main__":
    sys.exit(main())
