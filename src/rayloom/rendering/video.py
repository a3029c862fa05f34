"""Writing an MP4 that browsers and video editors play, a frame at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from rayloom.base.store import SIGNATURE
from rayloom.base.threads import thread_count

LONGEST_SIDE = 8192  # H.264's highest level ends here.
_TAGS = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "iec61966-2-1", "color_range": "tv"}


@contextmanager
def video_file(path: Path, width: int, height: int, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a uint8 grey or RGB picture. An odd side gains a pixel, as yuv420p demands."""
    import av  # Pictures do without it.
    from av.video.reformatter import ColorRange, Colorspace

    with av.open(path.absolute(), "w", "mp4", {"movflags": "+faststart"}) as container:
        container.metadata["comment"] = SIGNATURE
        options = {"crf": "18", "preset": "veryfast", "threads": str(thread_count())} | _TAGS
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        stream.width, stream.height, stream.pix_fmt = width + width % 2, height + height % 2, "yuv420p"

        def append(picture: np.ndarray) -> None:
            rgb = np.broadcast_to(picture.reshape(height, width, -1), (height, width, 3))
            even = np.ascontiguousarray(np.pad(rgb, ((0, height % 2), (0, width % 2), (0, 0)), "edge"))
            frame = av.VideoFrame.from_ndarray(even, "rgb24")
            yuv = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
            container.mux(stream.encode(yuv))

        yield append
        container.mux(stream.encode())
