"""Small RGB panels, and ways to put them together."""

from collections.abc import Sequence

import numpy as np

from replaykit._optional import opencv
from replaykit.view.labels import shorten

Colour = tuple[int, int, int]

BACKGROUND: Colour = (22, 25, 32)
INK: Colour = (228, 232, 240)
FAINT: Colour = (146, 155, 172)
BLUE: Colour = (96, 165, 250)
GREEN: Colour = (74, 222, 128)
RED: Colour = (248, 113, 113)
LINE_HEIGHT = 20

_SCALE = 0.45


def blank(height: int, width: int, colour: Colour = BACKGROUND) -> np.ndarray:
    return np.tile(np.array(colour, np.uint8), (height, width, 1))


def text(line: str, colour: Colour = INK, width: int | None = None) -> np.ndarray:
    """One line, cut or padded to `width` if that is given."""
    cv2 = opencv()
    # Before version 5, OpenCV's fonts have only ASCII.
    line = "".join(c if " " <= c <= "~" else "?" for c in shorten(line, 120))
    if width is None:
        width = cv2.getTextSize(line, cv2.FONT_HERSHEY_SIMPLEX, _SCALE, 1)[0][0] + 2
    panel = blank(LINE_HEIGHT, width)
    cv2.putText(panel, line, (0, 14), cv2.FONT_HERSHEY_SIMPLEX, _SCALE, colour, 1, cv2.LINE_AA)
    return panel


def zoom(picture: np.ndarray, side: int) -> np.ndarray:
    """Enlarged by a whole factor to about `side` pixels, so that pixels stay exact."""
    factor = max(1, round(side / max(picture.shape[:2])))
    return picture.repeat(factor, 0).repeat(factor, 1)


def bars(values: np.ndarray, limit: float, height: int, width: int) -> np.ndarray:
    """A bar for each value around a zero line, `limit` reaching the edge. NaN is magenta."""
    panel, middle = blank(height, width, (34, 38, 48)), height // 2
    cell = width // len(values)
    for place, value in enumerate(values.tolist()):
        columns = slice(place * cell + cell // 6, (place + 1) * cell - cell // 6)
        if np.isfinite(value):
            top = middle - round(max(-1, min(1, value / limit)) * (middle - 2))
            panel[min(top, middle) : max(top, middle) + 1, columns] = BLUE
        else:
            panel[:, columns] = 255, 0, 255
    panel[middle] = FAINT
    return panel


def column(panels: Sequence[np.ndarray], gap: int = 0) -> np.ndarray:
    """One below the other, flush left."""
    height = sum(len(panel) + gap for panel in panels) - gap
    image, top = blank(height, max(panel.shape[1] for panel in panels)), 0
    for panel in panels:
        image[top : top + len(panel), : panel.shape[1]] = panel
        top += len(panel) + gap
    return image


def row(panels: Sequence[np.ndarray], gap: int = 0) -> np.ndarray:
    """Side by side, flush top."""
    return column([panel.swapaxes(0, 1) for panel in panels], gap).swapaxes(0, 1)


def grid(panels: Sequence[np.ndarray], columns: int, gap: int) -> np.ndarray:
    starts = range(0, len(panels), columns)
    return column([row(panels[start : start + columns], gap) for start in starts], gap)


def framed(panel: np.ndarray, margin: int = 12) -> np.ndarray:
    image = blank(panel.shape[0] + 2 * margin, panel.shape[1] + 2 * margin)
    image[margin:-margin, margin:-margin] = panel
    return image
