"""Painting for the live viewer: coarse and quick at first, then sharper, in pieces between which it can give up."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rayloom.geometry.cameras import Camera
from rayloom.rendering.frames import Frame, render_frame
from rayloom.rendering.model import Renderer

_PIECE_SECONDS = 0.05  # A coarse frame, or a strip of a sharper one.
_FEWEST_PIXELS = 32 * 24  # Of a frame.
_SHARPENING = 3  # Each pass has so many times the pixels of the last, each way.
_WORTHWHILE = 1.5  # A pass that is not so many times sharper than another is left out.


@dataclass
class Painter:
    pixels: float = _FEWEST_PIXELS  # How many this machine and model manage in one piece.
    overhead: float = 0  # The seconds that even the smallest piece takes: each one projects all of a model's Gaussians.

    def sketch(self, renderer: Renderer, camera: Camera) -> Frame:
        return self._timed(renderer, camera.downscaled(self._coarseness(camera)))

    def passes(self, renderer: Renderer, camera: Camera) -> Iterator[Frame | None]:
        """Ever sharper frames than the sketch, up to the camera's own size, and None after each strip."""
        self._time_overhead(renderer, camera)
        factor = self._coarseness(camera)
        while (factor := factor / _SHARPENING) >= _WORTHWHILE:
            yield from self._in_strips(renderer, camera.downscaled(factor))
        yield from self._in_strips(renderer, camera)

    def within(self, renderer: Renderer, camera: Camera, seconds: float) -> Iterator[Frame | None]:
        """The sharpest frame that about so much work gives, and None after each strip.

        If painting it shows the machine to be much quicker than was thought, a sharper one follows.
        """
        self._time_overhead(renderer, camera)
        factor = math.inf
        while (finer := self._coarseness(camera, seconds / self._piece_seconds)) < factor / _WORTHWHILE:
            factor = 1 if finer < _WORTHWHILE else finer
            yield from self._in_strips(renderer, camera.downscaled(factor))

    @property
    def _piece_seconds(self) -> float:
        return _PIECE_SECONDS + 2 * self.overhead

    def _coarseness(self, camera: Camera, pieces: float = 1) -> float:
        return max(1, (camera.width * camera.height / max(_FEWEST_PIXELS, pieces * self.pixels)) ** 0.5)

    def _in_strips(self, renderer: Renderer, camera: Camera) -> Iterator[Frame | None]:
        strips, top = [], 0
        while top < camera.height:
            rows = min(camera.height - top, max(1, int(self.pixels / camera.width)))
            strips.append(self._timed(renderer, replace(camera, height=rows, cy=camera.cy - top)))
            top += rows
            yield None
        yield Frame(*(np.vstack([getattr(s, name) for s in strips]) for name in ("rgb", "alpha", "disparity")))

    def _time_overhead(self, renderer: Renderer, camera: Camera) -> None:
        began = time.perf_counter()
        render_frame(renderer, camera.resized(4, 4))
        self.overhead = time.perf_counter() - began

    def _timed(self, renderer: Renderer, camera: Camera) -> Frame:
        began = time.perf_counter()
        frame = render_frame(renderer, camera)
        measured = frame.alpha.size * self._piece_seconds / (time.perf_counter() - began)
        # It grows slowly, because a strip of empty sky says little about the next.
        self.pixels = min((self.pixels * measured) ** 0.5, 1.5 * self.pixels)
        return frame
