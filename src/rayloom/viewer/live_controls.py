"""The part of the live viewer's panel that all browsers share."""

import math
from typing import Any

import numpy as np
import viser

from rayloom.geometry.space import transformed
from rayloom.rendering.boxes import Cropped
from rayloom.rendering.model import Model, Renderer, at_time, period_of
from rayloom.viewer.live_crop import Crop
from rayloom.viewer.live_flags import as_html, flags_for, plain_number, two_points
from rayloom.viewer.live_ruler import Ruler
from rayloom.viewer.live_stage import BLUE, Stage


class Controls:
    """`held` has the options with which the model was opened, such as its light. The flags repeat them."""

    def __init__(self, server: viser.ViserServer, stage: Stage, model: Model, held: dict[str, Any]) -> None:
        self._model, self._stage, self._held, self._period, gui = model, stage, held, period_of(model), server.gui
        gui.configure_theme(show_logo=False, show_share_button=False, brand_color=BLUE)
        self._shown = gui.add_dropdown("Show", ("colour", "depth", "normals"))
        real = not model.capture.made_up
        self._cameras = gui.add_checkbox("Cameras", real, hint="Click one to look through it.", visible=real)
        first, last = map(float, self._period or (0, 0))
        step = 10.0 ** math.floor(math.log10((last - first or 1) / 100))
        self._clock: Any = gui.add_slider("Time", first, last, step, first, visible=bool(self._period))
        self._crop, self.ruler = Crop(server, stage, model), Ruler(server, stage)
        self._first_view: str | None = None
        gui.add_button("Make this the page's first view").on_click(self._keep_view)
        self._flags = gui.add_html("")

    @property
    def inputs(self) -> tuple[object, ...]:
        """All that the user has set. `follow` is due when it changes."""
        return *self.looks, self._first_view, *self.ruler.inputs

    @property
    def looks(self) -> tuple[object, ...]:
        """Those inputs that change the picture."""
        return self.shown, self.draws_cameras, self.ruler.is_on, self.time, *self._crop.inputs

    def follow(self) -> None:
        self._crop.follow()
        self.ruler.follow()
        self._flags.content = as_html(self.flags)

    @property
    def shown(self) -> str:
        return self._shown.value

    @property
    def draws_cameras(self) -> bool:
        return self._cameras.value and not self.ruler.is_on  # They would take the clicks.

    @property
    def has_overlay(self) -> bool:
        """Whether there are lines for the model to hide."""
        return not self.ruler.is_on and (self.draws_cameras or self._crop.box is not None)

    @property
    def time(self) -> float | None:
        return float(np.clip(self._clock.value, *self._period)) if self._period else None

    def go_to(self, time: float | None) -> None:
        if self._period and time is not None:
            self._clock.value = float(time)

    @property
    def renderer(self) -> Renderer:
        model, box = at_time(self._model, self.time), self._crop.box
        return Cropped(model, [box.moved(model.space.field_from_world)]) if box else model

    @property
    def flags(self) -> dict[str, str]:
        options = self._held | {"crop": self._crop.box, "first_view": self._first_view}
        if self.time is not None:
            options["time"] = plain_number(self.time)
        if length := self.ruler.length:
            options["distance"] = [*two_points(self.ruler.points), plain_number(length)]
        return flags_for(options)

    def _keep_view(self, event: viser.GuiEvent[Any]) -> None:
        if event.client:
            eye = event.client.camera
            points = transformed(self._stage.world_from_stage, [eye.position, eye.look_at])
            self._first_view = ",".join(two_points(points))
