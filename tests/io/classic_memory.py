"""A small classic DQN memory. As a script, in Python 2 or 3, it writes the pickles in files/.

python classic_memory.py FOLDER PROTOCOL...
"""

import collections
import os
import pickle
import sys

import numpy as np


def memory():
    """Two episodes of channel-last stacks, whose frames hold every byte value between them."""
    steps = collections.deque(maxlen=50)
    for episode in range(2):
        frames = [(np.arange(256) * (2 * t + 1) + episode).astype("u1") for t in range(3)]
        frames = [frame.reshape(16, 16) for frame in frames]
        state = np.stack([frames[0]] * 4, axis=2)
        for t in (1, 2):
            following = np.append(state[:, :, 1:], frames[t][:, :, None], axis=2)
            action = np.int64(t) if episode else t
            reward = np.float64(-0.5) if episode else 1.0
            steps.append(
                [state, action, reward, following, np.bool_(t == 2) if episode else t == 2]
            )
            state = following
    return steps


if __name__ == "__main__":
    for protocol in sys.argv[2:]:
        parts = "classic-python", str(sys.version_info[0]), "-numpy", np.__version__[0]
        name = "".join(parts) + "-protocol" + protocol + ".pkl"
        with open(os.path.join(sys.argv[1], name), "wb") as file:
            (__import__("cPickle") if sys.version[0] == "2" else pickle).dump(
                memory(), file, int(protocol)
            )
