"""Which grey stands for which value, so that pixels look as they are and depth can be read."""

from collections.abc import Iterable

import numpy as np

from replaykit.view.labels import on_one_scale

# Rising values that are drawn as evenly spaced greys, from black to white.
Levels = tuple[float, ...]

PIXELS: Levels = 0.0, 255.0

_SAMPLE = 2**16  # values are enough to find quantiles in
_STEPS = 8  # between the quantiles


def suiting(values: np.ndarray, is_colour: bool) -> Levels:
    """The levels for pictures with these values.

    Ordinary pixels keep their range. Other greys follow the quantiles of the values: a straight
    scale would leave a scene in a few shades beside a far plane, a horizon or holes of zero.
    """
    values = values.ravel()
    low, high = _range([values]) or (0.0, 0.0)
    if len(values) > _SAMPLE:
        values = values[np.random.default_rng(0).integers(len(values), size=_SAMPLE)]
    is_bytes, values = values.dtype == np.uint8, values[np.isfinite(values)].astype(np.float64)
    inner = values[(low < values) & (values < high)]
    for black, white in [PIXELS, (0.0, 1.0), (-1.0, 1.0)]:
        if black <= low and high <= white and high - black > (white - black) / 4:
            pixels = (values - black) * 255 / (white - black)
            is_whole = np.allclose(pixels, pixels.round(), rtol=0, atol=0.01)
            if is_colour or (is_whole and not _is_narrow(inner, white - black)):
                return black, white
    if low == high:
        return PIXELS if is_bytes and not high else (min(low, 0.0), max(high, 1.0))
    if is_colour or not len(inner):
        return low, high
    shares = np.linspace(0.01, 0.99, _STEPS + 1)
    return low, *np.unique(np.quantile(inner, shares, method="nearest")).tolist(), high


def covering(levels: Levels, arrays: Iterable[np.ndarray]) -> Levels:
    """`levels` with their ends moved out as far as it takes to clip nothing in `arrays`."""
    low, high = _range(arrays) or (levels[0], levels[-1])
    return min(levels[0], low), *levels[1:-1], max(levels[-1], high)


def stated(levels: Levels) -> list[str] | None:
    """The values that are drawn black, mid-grey and white; None for ordinary pixels."""
    if levels == PIXELS:
        return None
    middle = levels[(len(levels) - 1) // 2] / 2 + levels[len(levels) // 2] / 2
    return on_one_scale(levels[0], middle, levels[-1])


def to_rgb(picture: np.ndarray, levels: Levels) -> np.ndarray:
    """An (H, W, 3) uint8 picture. Values that are not finite become magenta."""
    picture = rgb = np.atleast_3d(picture)
    if picture.dtype != np.uint8 or levels != PIXELS:
        with np.errstate(all="ignore"):
            greys = np.interp(picture.astype(np.float64), levels, np.linspace(0, 255, len(levels)))
            rgb = np.nan_to_num(greys).round().astype(np.uint8)
    rgb = rgb.repeat(3 // rgb.shape[2], 2)
    if picture.dtype.kind == "f":
        rgb[~np.isfinite(picture).all(2)] = 255, 0, 255
    return rgb


def _is_narrow(values: np.ndarray, span: float) -> bool:
    """Whether many shades lie within a quarter of `span`, as those of depth in bytes may."""
    return len(values) > 0 and np.ptp(values) < span / 4 and len(np.unique(values)) >= _STEPS


def _range(arrays: Iterable[np.ndarray]) -> tuple[float, float] | None:
    finite = [a[np.isfinite(a)] if a.dtype.kind == "f" else a for a in arrays]
    ends = [float(end(a)) for a in finite if a.size for end in (np.min, np.max)]
    return (min(ends), max(ends)) if ends else None
