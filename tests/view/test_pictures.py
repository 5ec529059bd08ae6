import cv2
import numpy as np
import pytest
from PIL import Image, ImageSequence

from replaykit import view
from tests.view import buffers

RED, BLUE = (255, 0, 0), (0, 0, 255)


def decode(path, fps=15):
    """(RGB frames, seconds). A GIF holds equal frames as one that lasts longer."""
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            found = [
                (np.array(frame.convert("RGB")), frame.info["duration"])
                for frame in ImageSequence.Iterator(gif)
            ]
        frames, durations = zip(*found, strict=True)
        repeats = [round(ms * fps / 1000) for ms in durations]
        return np.repeat(frames, repeats, axis=0), sum(durations) / 1000
    reader, frames = cv2.VideoCapture(str(path)), []
    while (frame := reader.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames), len(frames) / reader.get(cv2.CAP_PROP_FPS)


def where(image, colour):
    return np.argwhere(np.abs(image.astype(int) - colour).max(2) < 24)


@pytest.mark.parametrize(("name", "error"), [("a.gif", 0), ("100%d.mp4", 8)])
def test_videos_keep_frames_colours_and_speed(tmp_path, name, error):
    frames = np.zeros((15, 33, 47, 3), np.uint8)
    frames[:5], frames[5:] = RED, BLUE
    frames[9, 16:32, 16:32] = 255

    def through_one_array():
        reused = np.empty_like(frames[0])
        for frame in frames:
            reused[:] = frame
            yield reused

    view.write_video(tmp_path / name, through_one_array(), fps=15)
    found, seconds = decode(tmp_path / name)
    assert len(found) == 15 and seconds == pytest.approx(1, abs=0.01)
    assert np.abs(found[:, :33, :47].astype(int) - frames).mean((1, 2, 3)).max() <= error


def test_a_gif_may_stand_still_for_longer_than_one_frame_can_last(tmp_path):
    view.write_video(tmp_path / "a.gif", np.zeros((200, 8, 8), np.uint8), fps=0.1)
    found, seconds = decode(tmp_path / "a.gif", fps=0.1)
    assert (len(found), seconds) == (200, 2000) and not found[:, 1:].any()


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
@pytest.mark.parametrize(
    ("frames", "fps", "message"),
    [
        ([], 15, "no frames"),
        ([np.zeros((16, 16, 3))], 15, "must be uint8"),
        ([np.zeros((16, 16), "u1"), np.zeros((16, 18), "u1")], 15, "frame 1 has shape"),
        ([np.zeros((1, 9000), "u1")], 15, "exceed"),
        ([np.zeros((16, 16), "u1")], 0, "fps"),
    ],
)
def test_a_failed_video_leaves_the_old_file(tmp_path, name, frames, fps, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=message):
        view.write_video(tmp_path / name, frames, fps=fps)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_running_out_of_room_is_an_error(tmp_path, name):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            view.write_video(tmp_path / name, buffers.noise(40, 64, 64), fps=15)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_unknown_suffixes_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\.mp4 or \.gif"):
        view.write_video(tmp_path / "a.avi", buffers.noise(1, 8, 8), fps=1)
    with pytest.raises(ValueError, match=r"\.png or \.jpg"):
        view.write_image(tmp_path / "a", buffers.noise(8, 8))


def test_a_step_has_obs_above_next_obs_in_true_colours(tmp_path):
    view.write_image(tmp_path / "a.png", view.step_image(buffers.red_then_blue(), 1))
    image = np.array(Image.open(tmp_path / "a.png"))
    red, blue = where(image, RED), where(image, BLUE)
    assert len(red) == len(blue) >= 24 * 32 and red[:, 0].max() < blue[:, 0].min()


def test_a_contact_sheet_follows_its_batch():
    buffer = buffers.red_then_blue()
    sheet = view.contact_sheet(buffer, buffer.get([2, 0, 1]), columns=3)
    red, blue = where(sheet, RED), where(sheet, BLUE)
    assert len(red) == 2 * len(blue) and blue[:, 1].max() < red[:, 1].min()
    assert len(where(view.contact_sheet(buffer), RED)) == len(red)
    with pytest.raises(ValueError, match="one batch axis"):
        view.contact_sheet(buffer, buffer[0])


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_an_episode_ends_on_its_last_next_obs(tmp_path, name):
    view.write_episode(tmp_path / name, buffers.red_then_blue(), 0)
    centres = decode(tmp_path / name)[0][:, 100, 100].astype(int)
    assert np.abs(centres - [RED, RED, BLUE, BLUE]).max() < 12
    with pytest.raises(ValueError, match="episode must be"):
        view.write_episode(tmp_path / name, buffers.red_then_blue(), 1)


@pytest.mark.parametrize("make", [buffers.cartpole, buffers.hostile])
def test_vectors_and_dicts_are_drawn(tmp_path, make):
    buffer = make()
    view.write_episode(tmp_path / "a.mp4", buffer, 0)
    assert len(decode(tmp_path / "a.mp4")[0]) == len(buffer.episodes()[0]) + 1
    has_nan = len(where(view.step_image(buffer, 3), (255, 0, 255))) > 0
    assert has_nan == (make is buffers.hostile)
