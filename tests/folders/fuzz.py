"""Damages a folder's manifest and segments, mostly under valid checksums. Run it so:

NUMBA_BOUNDSCHECK=1 python -m tests.folders.fuzz ROUNDS [SEED]
"""

import collections
import contextlib
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import replaykit as rk
from replaykit._directory import Directory
from replaykit.buffers.folder import manifest
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.transfer import make, transfer
from replaykit.storage.mapped import segments
from tests.snapshot.fuzz import ODD, damage, originals, places, use


def in_folders(root):
    segments.SEGMENT_BYTES = 2**9
    for number, source in enumerate(originals()):
        if isinstance(source, rk.ReplayBuffer):
            folder = root / str(number)
            with make(Reader(source).spec, source.capacity, like=source, path=folder) as buffer:
                transfer(source, buffer), transfer(source, buffer)
                step = buffer[-1]
                buffer.add(step.obs, step.action, 0, step.next_obs, False)
            yield folder


def spoil(rng, folder):
    state, kind = (
        manifest.read(Directory(folder)),
        rng.choice(["segment", "value", "file"], p=[0.5, 0.3, 0.2]),
    )
    del state["sha256"], state["version"], state["format"]
    files = sorted(folder.glob("*-*.bin" if kind == "segment" else "*"))
    path = files[rng.integers(len(files))]
    if kind == "value":
        found = list(places(state["store"] if rng.random() < 0.6 else state))
        part, key = found[rng.integers(len(found))]
        part[key] = ODD[rng.integers(len(ODD))]
    else:
        path.write_bytes(damage(rng, path.read_bytes()))
    if kind == "segment":  # a sum of None is not compared, so the audit alone stands guard
        for part, key in list(places(state)):
            if key == "sums":
                part[key] = [None] * len(part[key])
    if kind != "file":
        manifest.write(Directory(folder), state)


def read(folder, how):
    """Damage may show at any first use. A buffer that has been read whole must then work."""
    with contextlib.ExitStack() as stack:
        try:
            buffer = rk.follow(folder) if how == "follow" else rk.load(folder)
            if how == "reopen":
                options = {"path": folder, "codec": buffer.codec}
                buffer = stack.enter_context(type(buffer)(buffer.capacity, **options))
            if buffer.observation_space is None or buffer.action_space is None:
                return "loaded"
            if len(buffer):
                buffer.column("episode"), buffer.get(buffer[-1].id)
            buffer[:]
            if how == "follow":
                return "loaded"
            use(buffer)  # a first write, or a copy, checks the rows as a file's are
        except rk.FormatError:
            return "refused"
    return "loaded"


def main(rounds, seed=0):
    warnings.simplefilter("ignore")
    rng, outcomes = np.random.default_rng(seed), collections.Counter()
    with tempfile.TemporaryDirectory() as root:
        folders, copy = list(in_folders(Path(root))), Path(root, "copy")
        for turn in range(rounds):
            spoil(rng, shutil.copytree(folders[turn % len(folders)], copy))
            outcomes[read(copy, rng.choice(["load", "follow", "reopen"]))] += 1
            shutil.rmtree(copy)
    print(f"{outcomes['loaded']} loaded, {outcomes['refused']} refused")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
