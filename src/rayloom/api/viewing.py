"""`view`."""

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model
from rayloom.rendering.model import Model
from rayloom.viewer.live import LiveViewer


def view(model: Model | Place, *, port: int = 8080, device: Device = "auto", threads: int | None = None) -> LiveViewer:
    """Serve a live view of a model on this machine's loopback address, at `port` or the next that is free.

    It returns at once. The viewer has a `url`; `wait()` blocks until Ctrl-C, and `close()` or `with` ends it.
    """
    with computing(device, threads):
        viewer = LiveViewer(as_model(model), port)
        viewer.paint_in_background()
    return viewer
