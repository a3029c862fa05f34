"""The live viewer: a viser server on loopback, to whose browsers one thread sends pictures of any model."""

import atexit
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import redirect_stdout
from contextvars import copy_context
from functools import cached_property
from io import StringIO
from typing import Self

import numpy as np
import viser

from rayloom.base.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.rendering.boxes import Cropped
from rayloom.rendering.frames import Frame
from rayloom.rendering.model import Model, at_time
from rayloom.rendering.pictures import depth_picture, depth_range, normal_picture
from rayloom.rendering.surfaces import SOLID, normals_of
from rayloom.training.runs import Run
from rayloom.viewer.live_controls import Controls
from rayloom.viewer.live_painting import Painter
from rayloom.viewer.live_server import PrivateServer

_REST_SECONDS = 0.15  # A camera that has not moved for so long is worth a sharp picture.
_IDLE_SECONDS = 0.01
_FAR_AWAY = 1e3


def check_port(port: int) -> None:
    if not 0 <= port <= 64000:
        raise RayloomError(f"`port=` must be between 0 and 64000, not {port}.")


class LiveViewer:
    """Serves `model` at `url` until `close()`. It is a context manager."""

    def __init__(self, model: Model, port: int) -> None:
        check_port(port)
        self._server = PrivateServer(port)
        self.url = self._server.url
        self._model, self._painter, self._controls = model, Painter(), Controls(self._server, model)
        self._jobs: dict[int, Iterator[bool]] = {}  # By browser.
        self._stale: set[int] = set()  # The browsers whose picture has to be begun again.
        self._closed, self._painting = threading.Event(), Future[None]()
        self._painting.set_result(None)
        self._controls.on_change(lambda: self._stale.update(self._server.get_clients()))
        self._server.on_client_connect(self._greet)

    def __repr__(self) -> str:
        return f"LiveViewer({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def paint_in_background(self) -> None:
        def paint() -> None:
            try:
                while not self._closed.is_set():
                    if not self.paint():
                        time.sleep(_IDLE_SECONDS)
                self._painting.set_result(None)
            except Exception as error:  # For `wait` to raise.
                self._painting.set_exception(error)

        self._painting = Future()
        threading.Thread(target=copy_context().run, args=[paint], name="rayloom-viewer", daemon=True).start()
        atexit.register(self.close)  # PyTorch aborts if the interpreter ends under a thread that is inside it.

    def wait(self) -> None:
        """Block until Ctrl-C or `close()`."""
        while not self._painting.done():
            time.sleep(0.1)  # On Windows, Ctrl-C does not interrupt waiting for a lock.
        self._painting.result()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            atexit.unregister(self.close)
            self._painting.exception()  # Waits for the piece in hand.
            with redirect_stdout(StringIO()):
                self._server.stop()

    @property
    def has_work(self) -> bool:
        return bool(self._jobs or self._stale)

    def paint(self) -> bool:
        """Do a twentieth of a second's work for each browser. False if there was none to do."""
        stale = [self._stale.pop() for _ in range(len(self._stale))]
        clients = self._server.get_clients()
        self._jobs |= {number: self._pictures(clients[number]) for number in stale if number in clients}
        worked = {number: next(job, None) for number, job in self._jobs.items() if number in clients}
        self._jobs = {number: self._jobs[number] for number, busy in worked.items() if busy is not None}
        return any(worked.values())

    def refresh(self, status: str) -> None:
        """The model has changed. Browsers whose picture is finished get a new one, without the coarse start."""
        self._controls.status.value, self._controls.status.visible = status, True
        self.__dict__.pop("_depths", None)
        for number, client in self._server.get_clients().items():
            self._jobs.setdefault(number, self._pictures(client, moved=False))

    async def _greet(self, client: viser.ClientHandle) -> None:
        client.camera.on_update(lambda _: self._stale.add(client.client_id))
        self._stale.add(client.client_id)

    @cached_property
    def _depths(self) -> tuple[float, float]:
        return depth_range(self._model, self._model.capture.viewpoints)

    def _pictures(self, client: viser.ClientHandle, moved: bool = True) -> Iterator[bool]:
        """Send ever sharper pictures, and yield after each piece whether that was work or waiting."""
        if not (camera := self._controls.camera_of(client)):
            return
        model, crop = at_time(self._model, self._controls.time), self._controls.crop
        renderer = Cropped(model, crop.moved(model.space.field_from_world)) if crop else model
        if moved:
            self._send(client, camera, self._painter.sketch(renderer, camera), sharp=False)
            rested = time.monotonic() + _REST_SECONDS
            yield True
            while time.monotonic() < rested:
                yield False
        for frame in self._painter.passes(renderer, camera):
            if frame and ((sharp := frame.alpha.shape == (camera.height, camera.width)) or moved):
                self._send(client, camera, frame, sharp)
            yield True

    def _send(self, client: viser.ClientHandle, camera: Camera, frame: Frame, sharp: bool) -> None:
        height, width = frame.alpha.shape
        match self._controls.shown:
            case "depth":
                picture = depth_picture(frame, *self._depths)
            case "normals":
                picture = normal_picture(frame, normals_of(frame.depth, camera.resized(width, height)))
            case _:
                picture = frame.rgb
        depth = None
        if self._controls.has_overlay:  # With depth, the model hides the lines behind it.
            skip = np.s_[:: 1 + sharp, :: 1 + sharp]
            depth = np.where(frame.alpha[skip] >= SOLID, frame.depth[skip] * self._controls.scale, _FAR_AWAY)
        client.scene.set_background_image(picture, "jpeg", jpeg_quality=95 if sharp else 70, depth=depth)


class TrainingView:
    """Paints between the steps of a training, so that nothing reads the field while it is written."""

    _SHARE = 0.25  # The most of the time that an open browser may take.
    _REFRESH_SECONDS = 2.0

    def __init__(self, viewer: LiveViewer) -> None:
        self._viewer, self._paint_from, self._refresh_from = viewer, 0.0, 0.0

    def after_step(self, run: Run) -> None:
        began, counters = time.monotonic(), run.record.tally
        if began >= self._refresh_from:
            self._viewer.refresh(f"step {counters.steps:,}, {run.record.budget.progress(counters):.0%}")
            self._refresh_from = began + self._REFRESH_SECONDS
        if began >= self._paint_from and self._viewer.has_work:
            run.method.eval()
            self._viewer.paint()
            self._paint_from = began + min(time.monotonic() - began, 0.5) / self._SHARE  # Compiling earns no pause.
