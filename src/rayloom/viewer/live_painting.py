"""Painting for the live viewer: coarse and quick at first, then sharper, in pieces between which it can give up."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rayloom.geometry.cameras import Camera
from rayloom.rendering.frames import Frame, render_frame
from rayloom.rendering.rays import Renderer

_PIECE_SECONDS = 0.05  # A coarse frame, or a strip of a sharper one.
_FEWEST_PIXELS = 32 * 24
_SHARPENING = 3  # Each pass has so many times the pixels of the last, each way.


@dataclass
class Painter:
    pixels: float = _FEWEST_PIXELS  # How many this machine and model manage in one piece.

    def sketch(self, renderer: Renderer, camera: Camera) -> Frame:
        return self._timed(renderer, camera.downscaled(self._coarseness(camera)))

    def passes(self, renderer: Renderer, camera: Camera) -> Iterator[Frame | None]:
        """Ever sharper frames than the sketch, up to the camera's own size, and None after each other strip."""
        factor = self._coarseness(camera)
        while True:
            factor = 1 if factor < 1.5 * _SHARPENING else factor / _SHARPENING
            whole, strips, top = camera.downscaled(factor), [], 0
            while top < whole.height:
                rows = min(whole.height - top, max(1, int(self.pixels / whole.width)))
                strips.append(self._timed(renderer, replace(whole, height=rows, cy=whole.cy - top)))
                top += rows
                yield None
            yield Frame(*(np.vstack([getattr(s, name) for s in strips]) for name in ("rgb", "alpha", "disparity")))
            if factor == 1:
                return

    def _coarseness(self, camera: Camera) -> float:
        return max(1, (camera.width * camera.height / self.pixels) ** 0.5)

    def _timed(self, renderer: Renderer, camera: Camera) -> Frame:
        began = time.perf_counter()
        frame = render_frame(renderer, camera)
        measured = frame.alpha.size * _PIECE_SECONDS / (time.perf_counter() - began)
        # It grows slowly, because a strip of empty sky says little about the next.
        self.pixels = max(_FEWEST_PIXELS, min((self.pixels * measured) ** 0.5, 1.5 * self.pixels))
        return frame
