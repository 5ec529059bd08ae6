"""Made-up frames from a camera that moves over a landscape, for the dense codec to work on."""

import numpy as np

from tests.twin import Screen


def landscape(rng, height, width, style):
    """(height, width, 3) floats from 0 to 255. Each style suits another of the codec's methods."""
    if style == "tiles":
        tiles = rng.integers(256, size=(5, 4, 4, 3))
        chosen = tiles[rng.integers(5, size=(height // 4 + 1, width // 4 + 1))]
        return np.concatenate(np.concatenate(chosen, 1), 1)[:height, :width].astype(float)
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(x * rng.uniform(0, 0.2) + y * rng.uniform(0, 0.2)) for _ in range(3)]
    if style == "grey":
        return np.repeat((120 + 40 * waves[0] + rng.normal(0, 2, x.shape))[..., None], 3, -1)
    return 128 + 90 * np.stack(waves, -1) * waves[0][..., None]


STYLES = "tiles", "grey", "waves"


class Camera(Screen):
    """A `Screen` whose background pans, and now and then cuts to a landscape of another style."""

    def __init__(self, rng, *arguments, style=None, pan=0.7, cut=0.03, **options):
        self.style, self.world = style, None
        super().__init__(rng, *arguments, pan=pan, cut=cut, **options)

    def _next_frame(self):
        height, width, _ = self.frame.shape
        if self.world is None or self.happens("cut"):
            style = self.style or self.rng.choice(STYLES)
            world = landscape(self.rng, height + 40, width + 40, style)
            wide = np.dtype(self.dtype).itemsize > 1
            self.world = (
                world > 128 if self.dtype is bool else world * (37 if wide else 1)
            ).astype(self.dtype)
            self.corner = np.array([20, 20])
        if self.happens("pan"):
            self.corner = np.clip(self.corner + self.rng.integers(-2, 3, 2), 0, 40)
        y, x = self.corner
        self.background = self.world[y : y + height, x : x + width]
        return super()._next_frame()


def film(buffer, count, seed=0, episode=50, **options):
    """Add `count` steps of a `Camera`, and return the buffer."""
    camera = Camera(np.random.default_rng(seed), **options)
    for step in range(count):
        done = step % episode == episode - 1
        buffer.add(camera.obs, step % 3, float(step), camera.step(), done, False)
        if done:
            camera.reset()
    return buffer
