import copy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import replaykit as rk
from tests.view import buffers


def naive(frames, size=2, value=0):
    padding = [(size, size)] * 2 + [(0, 0)] * (frames[0].ndim - 2)
    return np.hstack([np.pad(frame, padding, constant_values=value) for frame in frames])


def channels_first(frames):
    return [frame.transpose(2, 0, 1) for frame in frames]


# name: is it colour, depth, from frames to an observation
LAYOUTS = {
    "4HW": (False, 4, np.stack),
    "HW4": (False, 4, partial(np.stack, axis=-1)),
    "three grey frames first": (False, 3, np.stack),
    "three grey frames last": (False, 3, partial(np.stack, axis=-1)),
    "twelve grey frames": (False, 12, np.stack),
    "4HW1": (False, 4, lambda frames: np.stack(frames)[..., None]),
    "4HW3": (True, 4, np.stack),
    "43HW": (True, 4, lambda frames: np.stack(channels_first(frames))),
    "HW34": (True, 4, partial(np.stack, axis=-1)),
    "12HW": (True, 4, lambda frames: np.concatenate(channels_first(frames))),
    "HW12": (True, 4, partial(np.concatenate, axis=-1)),
    "HW": (False, 1, lambda frames: frames[0]),
    "HW1": (False, 1, lambda frames: frames[0][..., None]),
    "1HW": (False, 1, np.stack),
    "HW3": (True, 1, lambda frames: frames[0]),
    "3HW": (True, 1, lambda frames: channels_first(frames)[0]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "dtype"), [((21, 17), "u1"), ((5, 6), "u1"), ((40, 33), "f4")])
def test_every_layout_gives_its_frames_oldest_first(layout, size, dtype):
    colour, depth, join = LAYOUTS[layout]
    frames = buffers.noise(depth + 5, *size, *[3] * colour).astype(dtype)
    old, new = rk.debug_image(buffers.of(buffers.stacks(frames, depth, join)), 2, 3, 7)
    np.testing.assert_array_equal(old, naive(frames[2 : 2 + depth], 3, 7), strict=True)
    np.testing.assert_array_equal(new, naive(frames[3 : 3 + depth], 3, 7), strict=True)


@pytest.mark.parametrize("layout", ["4HW", "HW4", "4HW3", "43HW", "HW34", "12HW", "HW12"])
def test_stacks_that_never_overlap_are_split_by_their_shape(layout):
    colour, _, join = LAYOUTS[layout]
    frames = buffers.noise(3, 4, 20, 18, *[3] * colour)
    old, new = rk.debug_image(buffers.of([join(list(stack)) for stack in frames]), -1)
    np.testing.assert_array_equal(old, naive(frames[1]))
    np.testing.assert_array_equal(new, naive(frames[2]))


def test_a_stated_layout_is_believed():
    images = buffers.stacks(buffers.noise(6, 20, 20), 3, partial(np.stack, axis=-1))
    assert rk.debug_image(buffers.of(images, frames=None), 0, 0)[0].shape == (20, 20, 3)
    images = buffers.noise(3, 20, 20, 3)
    assert rk.debug_image(buffers.of(images, frames=(-1, 3)), 0, 0)[0].shape == (20, 60)


def test_a_scrolling_picture_is_one_picture():
    images = buffers.stacks(buffers.noise(30, 24, 3), 24)
    np.testing.assert_array_equal(rk.debug_image(buffers.of(images), 1, 0)[0], images[1])


def test_dict_leaves():
    front, rear = buffers.noise(3, 20, 20, 3), buffers.noise(3, 16, 16)
    buffer = buffers.of(
        [{"a": np.eye(2) * t, "front": front[t], "more": (t, rear[t])} for t in range(3)]
    )
    np.testing.assert_array_equal(rk.debug_image(buffer, 0)[1], naive([front[1]]))
    np.testing.assert_array_equal(rk.debug_image(buffer, 0, key=("more", 1))[0], naive([rear[0]]))
    with pytest.raises(ValueError, match=r"choose from .*obs\['front'\]"):
        rk.debug_image(buffer, key="side")


def test_a_random_step_does_not_change_training():
    buffer = buffers.of(buffers.noise(30, 16, 16), kind=rk.PrioritizedReplayBuffer, seed=0)
    twin = copy.deepcopy(buffer)
    assert len({rk.debug_image(buffer)[0].tobytes() for _ in range(12)}) > 1
    assert buffer.beta == twin.beta
    np.testing.assert_array_equal(buffer.sample(16).id, twin.sample(16).id)


def test_mistakes_are_named():
    images = buffers.red_then_blue()
    for arguments, message in [
        ((rk.ReplayBuffer(5),), "empty"),
        ((rk.ObjectBuffer(5),), "transitions"),
        ((buffers.cartpole(),), "no picture"),
        ((images, 0, -1), "pad_size"),
        ((images, 0, 2, 300), "pad_value"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.debug_image(*arguments)
    with pytest.raises(IndexError, match="outside a buffer of 3"):
        rk.debug_image(images, 3)


def test_importing_loads_no_heavy_library():
    heavy = {"cv2", "matplotlib", "torch", "starlette", "uvicorn", "PIL", "IPython"}
    code = f"import sys, replaykit.view; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_viewer_is_loaded_on_first_use():
    code = (
        "import sys, replaykit as rk; print('replaykit.view' in sys.modules); "
        "print(rk.debug_image is rk.view.debug_image, hasattr(rk, 'other'))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["False", "True", "False"]
