"""Measuring in the live viewer: two points picked on the model, and the length that is known to lie between them."""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
import viser

from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import transformed
from rayloom.rendering.frames import render_frame
from rayloom.rendering.model import Renderer
from rayloom.rendering.surfaces import SOLID, MedianDepth, offsets_of
from rayloom.viewer.live_stage import RED, Stage

_REACH = 3  # In pixels. People measure between corners, where a click easily lands on what lies behind.
_SAME_SURFACE = 1.05  # As a ratio of depths.


def point_under(renderer: Renderer, camera: Camera, place: tuple[float, float]) -> np.ndarray | None:
    """In the world, the foremost surface at or just beside a `place` in the picture, whose x and y go from 0 to 1."""
    side = 2 * _REACH + 1
    cx, cy = np.add((camera.cx, camera.cy), side / 2) - np.multiply(place, (camera.width, camera.height))
    patch = replace(camera, width=side, height=side, cx=cx, cy=cy)
    frame = render_frame(MedianDepth(renderer), patch)
    if not (solid := frame.alpha >= SOLID).any():
        return None
    pixels = np.argwhere(solid & (frame.depth <= _SAME_SURFACE * frame.depth[solid].min()))
    row, column = pixels[np.linalg.norm(pixels - _REACH, axis=1).argmin()]
    return camera.position + offsets_of(frame.depth, patch)[row, column]


class Ruler:
    def __init__(self, server: viser.ViserServer, stage: Stage) -> None:
        self._scene, self._stage, gui = server.scene, stage, server.gui
        self._on = gui.add_checkbox("Measure", False, hint="Give the model its real size, from a length that you know.")
        self._advice = gui.add_markdown("", visible=False)
        self._length = gui.add_number("Real length", 0.0, min=0.0, step=1e-4, visible=False, hint="In any unit.")
        self._marks: list[Any] = []
        self._listening = False
        self.points: list[np.ndarray] = []  # In the world.
        self.clicks: deque[viser.SceneClickEvent] = deque()

    @property
    def inputs(self) -> tuple[object, ...]:
        return self._on.value, self._length.value, *map(tuple, self.points)

    @property
    def is_on(self) -> bool:
        return self._on.value

    @property
    def length(self) -> float | None:
        """The real one, once it and both points are given."""
        return self._length.value if len(self.points) == 2 and self._length.value > 0 else None

    def add(self, point: np.ndarray) -> None:
        """A third point takes the place of the nearer one, so that each can be set again from close by."""
        gaps = [np.linalg.norm(point - each) for each in self.points]
        if len(gaps) == 2:
            self.points[int(np.argmin(gaps))] = point
        elif all(gaps):  # A double click has no length.
            self.points.append(point)

    def follow(self) -> None:
        if self._listening != (on := self.is_on):  # viser shows a hand in place of the arrow while clicks are heard.
            self._listening, self.points = on, []
            if on:
                self._scene.on_click()(self.clicks.append)
            else:
                self._scene.remove_click_callback()
        self._advice.content, self._advice.visible = f"<small>{self._advised()}</small>", on
        self._length.visible = len(self.points) == 2
        self._draw()

    def _advised(self) -> str:
        if len(self.points) < 2:
            return f"Click the {('first', 'second')[len(self.points)]} point on the model."
        apart = np.linalg.norm(self.points[1] - self.points[0])
        return f"A and B are {apart:.4g} apart in the model. A click moves the nearer one."

    def _draw(self) -> None:
        while self._marks:
            self._marks.pop().remove()
        staged = transformed(self._stage.stage_from_world, np.reshape(self.points, (-1, 3))).astype(np.float32)
        style: dict[str, Any] = {"colors": RED, "thickness_units": "screen"}
        for name, point in zip("AB", staged, strict=False):
            self._marks.append(self._scene.add_label(f"/{name}", name, position=point, anchor="bottom-left"))
            # A line without length is a dot, which keeps its size on the screen.
            ends = np.array([[point, point + 1e-5]])
            self._marks.append(self._scene.add_line_segments(f"/dot {name}", ends, thickness=9, **style))
        if len(staged) == 2:
            self._marks.append(self._scene.add_line_segments("/ruler", staged[None], thickness=2, **style))
