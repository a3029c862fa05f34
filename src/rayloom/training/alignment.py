"""Between a model with refined poses and a scene that has others."""

from dataclasses import dataclass

import numpy as np

from rayloom.geometry.alignment import aligning, differences
from rayloom.geometry.cameras import same_place
from rayloom.geometry.rigs import Rig
from rayloom.rendering.model import Model, at_time
from rayloom.scenes.scene import Scene, View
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
