"""What every command that takes a MODEL relies on, whether that is a run or was made from one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat

from rayloom.base.records import Stored
from rayloom.geometry.cameras import Camera, same_place
from rayloom.geometry.space import Space
from rayloom.scenes.scene import Scene, View, check_view_name, counting_order

if TYPE_CHECKING:
    from rayloom.rendering.rays import Rays, Rendered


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
    given: NamedCameras = {}  # If the poses in `train` are refined: those cameras as the scene has them.
    around: NamedCameras = {}  # A prior's cameras, where the model knows more than its few `train` views show.
    made_up: bool = False  # There never were photos: the cameras only say from where imported Gaussians look good.
    train_times: dict[str, FiniteFloat] = {}  # Of those views that have one, and only if they differ.
    test_times: dict[str, FiniteFloat] = {}

    @classmethod
    def of(cls, scene: Scene, path: Path | None, downscale: float = 1, hold_out: int | None = None) -> "Capture":
        train, test = ({view.name: view.camera for view in views} for views in (scene.train, scene.test))
        if path and str(path) != str(path).encode(errors="replace").decode():  # JSON cannot hold such a name.
            path = None
        train_times, test_times = (
            {view.name: view.time for view in views if view.time is not None} if scene.has_times else {}
            for views in (scene.train, scene.test)
        )
        times: dict[str, Any] = {"train_times": train_times, "test_times": test_times}
        return cls(scene=path, downscale=downscale, hold_out=hold_out, train=train, test=test, **times)

    @property
    def viewpoints(self) -> list[Camera]:
        """The cameras from which the model is known."""
        return [*self.train.values(), *self.around.values()]

    def describe(self) -> dict[str, Any]:
        return {"scene": self.scene and str(self.scene), "train_views": len(self.train), "test_views": len(self.test)}

    def instants(self, split: str) -> dict[str, float]:
        """When the "train" or "test" views were taken. Without times, they are numbered in the order of their names."""
        if self.train_times:
            return self.train_times if split == "train" else self.test_times
        numbers = {name: number for number, name in enumerate(sorted(self.train | self.test, key=counting_order))}
        return {name: numbers[name] for name in (self.train if split == "train" else self.test)}

    def refined(self, cameras: Sequence[Camera]) -> "Capture":
        """With the poses of `cameras` for the training views."""
        pairs = zip(self.train.items(), cameras, strict=True)
        train = {name: old.posed(new.world_from_camera) for (name, old), new in pairs}
        return self.model_copy(update={"given": self.given or self.train, "train": train})

    def trained_on(self, view: View) -> bool:
        """Whether a training view has this name and this pose, before refinement or after."""
        known = (cameras[view.name] for cameras in (self.train, self.given) if view.name in cameras)
        return any(same_place(camera, view.camera) for camera in known)

    def shifted(self, shift: float) -> "Capture":
        train, test = ({name: shifted(c, shift) for name, c in cameras.items()} for cameras in (self.train, self.test))
        return self.model_copy(update={"shift": self.shift + shift, "train": train, "test": test})


class Renderer(Protocol):
    """Anything that frames can be made of. Several threads call `render_rays` at once, with gradients off."""

    @property
    def space(self) -> Space: ...

    @property
    def rays_at_once(self) -> int:
        """How many rays to give `render_rays` in one call."""

    def render_rays(self, rays: "Rays") -> "Rendered": ...


class Model(Renderer, Protocol):
    """A run, a bake or an edit: it has a `folder`, a `capture` and a `space`, and can `render_rays`."""

    @property
    def folder(self) -> Path: ...

    @property
    def capture(self) -> Capture: ...


Shown = TypeVar("Shown", bound=Renderer)


def period_of(renderer: Renderer) -> tuple[float, float] | None:
    """The first and the last instant of a renderer that moves. Such a one has `period`, and `at(time)`."""
    return getattr(renderer, "period", None)


def at_time(renderer: Shown, time: float | None) -> Shown:
    """`renderer` at that instant, if it moves."""
    return renderer.at(time) if time is not None and period_of(renderer) else renderer  # type: ignore[attr-defined]
