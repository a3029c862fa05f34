"""What a bake learns from: a model's field, and its photos if they still show it."""

from pathlib import Path

from rayloom.baking.snerg.edits import blend_of
from rayloom.baking.snerg.folder import Baked
from rayloom.baking.students.folder import Taught
from rayloom.baking.teachers import Source
from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.progress import log
from rayloom.editing.stored import Edited
from rayloom.rendering.model import Capture, Model
from rayloom.rendering.volume import from_the_cpu
from rayloom.scenes.photos import Photos
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene
from rayloom.scenes.sizing import choose_shrink
from rayloom.training.runs import Run

_ANY_SIZE_SECONDS = 1e9  # A budget for which only memory limits the photos' size.


def source_of(model: Model, scene: Scene | Place | None, wants_photos: bool) -> Source:
    if isinstance(model, Edited):  # Photos would show what was cropped away, and lack what was added.
        if scene is not None:
            raise RayloomError(f"{model.folder} is edited, so it is tuned on its own renders. Leave out `scene=`.")
        parts = [_with_field(part.source) for part in model.parts]
        blend = blend_of(model, [from_the_cpu(part.method) for part in parts])
        return Source(blend, model.capture, None, shrink=min(part.record.shrink for part in parts))
    model = _with_field(model)
    capture, record, photos = model.capture, model.record, None
    if isinstance(model, Run) and model.method.varies:  # The photos show other lights or instants.
        if scene is not None:
            raise RayloomError(
                f"{model.folder} is wild or moves, so it is tuned on its own renders. Leave out `scene=`."
            )
    elif wants_photos and scene is not None:
        photos = _photos(scene, capture, record.shrink)
    # A prior's few photos would leave most voxels unseen. A bake that did without photos may be of a cropped model.
    elif (
        wants_photos
        and capture.scene
        and not capture.around
        and (isinstance(model, Run) or model.record.tuned_on == "photos")
    ):
        try:
            photos = _photos(capture.scene, capture, record.shrink)
        except RayloomError as error:
            log.info("Tuning on the model's own renders, since its photos cannot be used. %s", error)
    return Source(from_the_cpu(model.method), capture, photos, record.backdrop, record.shrink)


def _with_field(model: Model) -> Run | Baked | Taught:
    if not isinstance(model, Run | Baked | Taught):
        raise RayloomError(f"{model.folder} has no field to bake. Name a run, or a baked or edited folder.")
    return model


def _photos(scene: Scene | Place, capture: Capture, shrink: float) -> Photos:
    """Exactly the views that the model was trained on, so that test views stay unseen."""
    if isinstance(scene, Scene):
        scene = scene.downscaled(capture.downscale)
    else:
        scene = load_scene(Path(scene), downscale=capture.downscale)
    found = {view.name: view for view in scene.train}
    for name in capture.train:
        if name not in found or not capture.trained_on(found[name]):
            raise RayloomError(f"The view {name} is missing or has moved. Name the model's own scene with `scene=`.")
    views = [found[name].posed(camera.world_from_camera).downscaled(shrink) for name, camera in capture.train.items()]
    for_memory = choose_shrink(views, _ANY_SIZE_SECONDS, new_field=False)
    return Photos.load([view.downscaled(for_memory) for view in views])
