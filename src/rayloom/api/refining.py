"""Between a model with refined poses and a scene that has others: aligning the two, and `export_poses`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model, inputs_of
from rayloom.base.errors import RayloomError
from rayloom.base.store import output_folder
from rayloom.geometry.alignment import aligning, differences
from rayloom.geometry.cameras import same_place
from rayloom.geometry.rigs import Rig
from rayloom.geometry.space import transformed
from rayloom.rendering.model import Model, at_time
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.scenes.layouts.nerf_json import SINGLE_FILE
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene, View
from rayloom.scenes.writers import write_nerfstudio
from rayloom.training.registering import registered
from rayloom.training.scoring import PoseErrors

_MOST_STARTS = 64
_SAME_VIEW_DEGREES = 3


@dataclass(frozen=True, eq=False)
class Alignment:
    """A scene's frame against a model's, by the training cameras that they share."""

    model: Model
    model_from_scene: np.ndarray
    errors: PoseErrors | None = None
    unposed: bool = False  # The scene's poses say nothing.

    @classmethod
    def of(cls, model: Model, scene: Scene) -> "Alignment":
        """A model that kept its poses has kept its frame too."""
        own = model.capture.train
        pairs = [(own[view.name], view.camera) for view in scene.train if view.name in own]
        if not model.capture.given or len(pairs) < 2:
            return cls(model, np.eye(4))
        refined, theirs = zip(*pairs, strict=True)
        scene_from_model = aligning(refined, theirs)
        if Rig.of(theirs).is_unposed:
            return cls(model, np.linalg.inv(scene_from_model), unposed=True)
        angles, distances = differences([camera.moved(scene_from_model) for camera in refined], theirs)
        errors = PoseErrors(degrees=angles.mean(), worst_degrees=angles.max(), distance=distances.mean())
        return cls(model, np.linalg.inv(scene_from_model), errors)

    def was_trained_on(self, view: View) -> bool:
        """Training and test views may share a name, so the pose must agree too: roughly, if it has been refined."""
        capture = self.model.capture
        if not capture.given or view.name not in capture.train:
            return capture.trained_on(view)
        if view.name in capture.test and same_place(view.camera, capture.test[view.name]):
            return False
        turn = differences([self.carried(view).camera], [capture.train[view.name]])[0][0]
        return capture.trained_on(view) or (view.name not in capture.test and turn < _SAME_VIEW_DEGREES)

    def carried(self, view: View) -> View:
        """A view that was not trained on, in the model's frame."""
        return view.posed(self.model_from_scene @ view.camera.world_from_camera) if self.model.capture.given else view

    def trained(self, view: View) -> View:
        """A training view, with the pose that the model ended with."""
        return view.posed(self.model.capture.train[view.name].world_from_camera) if self.model.capture.given else view

    def registered(self, view: View) -> View:
        """A carried view, with the pose that suits the model best."""
        cameras = list(self.model.capture.train.values()) * self.unposed
        starts = [camera.world_from_camera for camera in cameras[:: len(cameras) // _MOST_STARTS + 1]]
        capture = self.model.capture  # Without times, a model that moves counts in frames.
        time = view.time if capture.train_times or view.time is not None else capture.instants("test").get(view.name)
        return registered(at_time(self.model, time), view, starts)


def scene_of(model: Model, scene: Scene | Place | None, job: str, read: Callable[[Path], Scene]) -> Scene:
    """The scene that is named, or else the one that `model` was trained from."""
    if isinstance(scene, Scene):
        return scene
    path = scene or model.capture.scene
    if path is None or (scene is None and not Path(path).exists()):
        fault = f"{path} is gone" if path else f"{model.folder} was trained from arrays, or moved by an edit"
        raise RayloomError(f"{job} needs the photos, but {fault}. Name the scene with --scene.")
    return read(Path(path))


def export_poses(
    model: Model | Place,
    out: Place,
    *,
    scene: Scene | Place | None = None,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Scene:
    """Write the scene of a model that refined its poses to the folder `out`, with those poses, and return it.

    `scene` names the photos if they have moved. Views that were not trained on become its test views, each with the
    pose that suits the model best.
    """
    folder = Path(out).expanduser()
    place = output_folder(folder, "scene", force=force, inputs=inputs_of(model, scene), names=[SINGLE_FILE])
    with place as output, computing(device, threads):
        model = as_model(model)
        if not model.capture.given:
            raise RayloomError(f"{model.folder} has its scene's own poses. Train with --refine-poses to learn better.")
        scene, known = scene_of(model, scene, "Exporting", load_scene), model.capture.train
        if missing := sorted(known.keys() - {view.name for view in scene.train}):
            raise RayloomError(f"The scene lacks the view {missing[0]}. Name the model's own scene with --scene.")
        alignment, others = Alignment.of(model, scene), scene.test or [v for v in scene.train if v.name not in known]
        scene = replace(
            scene,
            train=[alignment.trained(view) for view in scene.train if view.name in known],
            test=infer_in_parallel(alignment.registered, map(alignment.carried, others)),
            points=None if scene.points is None else transformed(alignment.model_from_scene, scene.points),
        )
        write_nerfstudio(scene, output.staging)
        output.commit(SINGLE_FILE)
    return load_scene(folder)
