"""Looking inside a buffer: pictures, videos, a summary and a web page.

Looking never samples, so it never changes training.
"""

from replaykit.view.pictures.drawing import contact_sheet, step_image, write_episode
from replaykit.view.pictures.files import write_image
from replaykit.view.pictures.strips import debug_image
from replaykit.view.pictures.video import write_video
from replaykit.view.summary.report import show_in_notebooks, summary
from replaykit.view.web.server import Viewer, serve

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
