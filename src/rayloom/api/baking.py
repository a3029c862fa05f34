"""`bake`."""

from pathlib import Path
from typing import Literal

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model, kind_of
from rayloom.baking.baker import Recipe, Source, bake_snerg
from rayloom.baking.edits import blend_of
from rayloom.baking.folder import RECORD_FILE, Baked, open_baked, save_bake
from rayloom.baking.pictures import CodecName
from rayloom.base.errors import RayloomError
from rayloom.base.files import check_vacant, new_folder, write_atomically
from rayloom.base.progress import log
from rayloom.editing.stored import Edited
from rayloom.geometry.cameras import same_place
from rayloom.rendering.model import Capture, Model
from rayloom.scenes.photos import Photos
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene
from rayloom.scenes.sizing import choose_shrink
from rayloom.training.runs import Run
from rayloom.viewer.page import PAGE_FILE, page_of

_ANY_SIZE_SECONDS = 1e9  # A budget for which only memory limits the photos' size.


def bake(
    model: Model | Place,
    out: Place,
    *,
    to: Literal["snerg"] = "snerg",
    codec: CodecName = "png",
    max_mb: float | None = None,
    seconds: float = 20,
    scene: Scene | Place | None = None,
    visibility: bool = True,
    title: str | None = None,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Baked:
    """Bake a model into sparse voxels in the folder `out`, whose index.html shows them with no other file.

    The page is at most `max_mb` megabytes; by default 40, and small enough for a phone. The voxels are tuned for up to
    `seconds` on the training photos, which `scene` names if they have moved, or else on the model's own renders.
    `visibility=False` also keeps what no training camera saw.
    """
    folder, recipe = Path(out).expanduser(), Recipe(codec, max_mb, seconds, visibility)
    if to != "snerg":
        raise RayloomError(f"This version of Rayloom bakes only to snerg, not to {to!r}. Leave out --to.")
    if (kind := kind_of(folder)) and kind.marker != RECORD_FILE:
        raise RayloomError(f"{folder} holds a model that is not baked. Choose another folder.")
    check_vacant(folder, force=force)
    with computing(device, threads):
        model = as_model(model)
        baked = bake_snerg(_source(model, scene, wants_photos=seconds > 0), recipe)
        named = model.capture.scene or model.folder.resolve()
        named = named.parent if named.suffix in (".json", ".npy") else named
        page = page_of(baked, named.name if title is None else title)
        with new_folder(folder) as target:
            save_bake(target, baked)
            write_atomically(target / PAGE_FILE, page)
        return open_baked(folder)


def _source(model: Model, scene: Scene | Place | None, wants_photos: bool) -> Source:
    if isinstance(model, Edited):  # Photos would show what was cropped away, and lack what was added.
        if scene is not None:
            raise RayloomError(f"{model.folder} is edited, so it is tuned on its own renders. Leave out --scene.")
        parts = [_with_field(part.source) for part in model.parts]
        blend = blend_of(model, [part.method for part in parts])
        return Source(blend, model.capture, None, shrink=min(part.record.shrink for part in parts))
    model = _with_field(model)
    capture, record, photos = model.capture, model.record, None
    if wants_photos and scene is not None:
        photos = _photos(scene, capture, record.shrink)
    elif wants_photos and capture.scene:
        try:
            photos = _photos(capture.scene, capture, record.shrink)
        except RayloomError as error:
            log.info("Tuning on the model's own renders, since its photos cannot be used. %s", error)
    return Source(model.method, capture, photos, record.backdrop, record.shrink)


def _with_field(model: Model) -> Run | Baked:
    if not isinstance(model, Run | Baked):
        raise RayloomError(f"{model.folder} has no field to bake. Name a run, or a baked or edited folder.")
    return model


def _photos(scene: Scene | Place, capture: Capture, shrink: float) -> Photos:
    """Exactly the views that the model was trained on, so that test views stay unseen."""
    if isinstance(scene, Scene):
        scene = scene.downscaled(capture.downscale)
    else:
        scene = load_scene(Path(scene), downscale=capture.downscale)
    found = {view.name: view for view in scene.train}
    for name, camera in capture.train.items():
        if name not in found or not same_place(found[name].camera, camera):
            raise RayloomError(f"The view {name} is missing or has moved. Name the model's own scene with --scene.")
    views = [found[name].downscaled(shrink) for name in capture.train]
    return Photos.load([view.downscaled(choose_shrink(views, _ANY_SIZE_SECONDS)) for view in views])
