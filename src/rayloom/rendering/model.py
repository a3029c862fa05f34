"""What every command that takes a MODEL relies on, whether that is a run or was made from one."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Protocol

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from rayloom.base.stored import Stored
from rayloom.geometry.cameras import Camera
from rayloom.rendering.rays import Renderer
from rayloom.scenes.scene import Scene, check_view_name


def _view_name(name: str) -> str:
    check_view_name(name)  # It becomes a file name.
    return name


NamedCameras = dict[Annotated[str, AfterValidator(_view_name)], Annotated[Camera, Stored()]]


def shifted(camera: Camera, shift: float) -> Camera:
    """`camera` with its rays so many focal lengths further up and to the left."""
    return replace(camera, cx=camera.cx + shift * camera.fx, cy=camera.cy + shift * camera.fy) if shift else camera


class Capture(BaseModel):
    """The cameras that a model was made from, in the input's frame, and where their photos were."""

    model_config = ConfigDict(frozen=True)

    scene: Path | None = None
    downscale: Annotated[float, Field(ge=1)] = 1
    hold_out: int | None = None
    shift: Annotated[float, Field(ge=0, le=1)] = 0  # The model expects the scene's cameras `shifted`, as these are.
    train: Annotated[NamedCameras, Field(min_length=1)]
    test: NamedCameras

    @classmethod
    def of(cls, scene: Scene, path: Path | None, downscale: float = 1, hold_out: int | None = None) -> "Capture":
        train, test = ({view.name: view.camera for view in views} for views in (scene.train, scene.test))
        if path and str(path) != str(path).encode(errors="replace").decode():  # JSON cannot hold such a name.
            path = None
        return cls(scene=path, downscale=downscale, hold_out=hold_out, train=train, test=test)

    def shifted(self, shift: float) -> "Capture":
        train, test = ({name: shifted(c, shift) for name, c in cameras.items()} for cameras in (self.train, self.test))
        return self.model_copy(update={"shift": self.shift + shift, "train": train, "test": test})


class Model(Renderer, Protocol):
    @property
    def folder(self) -> Path: ...

    @property
    def capture(self) -> Capture: ...
