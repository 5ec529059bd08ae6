"""Looking inside a buffer: pictures, videos, a summary and a web page.

Looking never samples, so it never changes training.
"""

from replaykit.view.drawing import contact_sheet, step_image, write_episode
from replaykit.view.images import write_image
from replaykit.view.report import show_in_notebooks, summary
from replaykit.view.server import Viewer, serve
from replaykit.view.strips import debug_image
from replaykit.view.video import write_video

__all__ = [
    "Viewer",
    "contact_sheet",
    "debug_image",
    "serve",
    "step_image",
    "summary",
    "write_episode",
    "write_image",
    "write_video",
]

show_in_notebooks()
