"""`bake`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model, inputs_of
from rayloom.baking.snerg.baker import Recipe, bake_snerg
from rayloom.baking.snerg.edits import blend_of
from rayloom.baking.snerg.folder import RECORD_FILE, Baked, open_baked, write_bake
from rayloom.baking.snerg.pictures import CodecName
from rayloom.baking.students import folder as students
from rayloom.baking.students.base import DistillationContext
from rayloom.baking.students.folder import Taught
from rayloom.baking.teachers import Source
from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.base.store import Output, output_folder
from rayloom.devices.choice import stay_on_the_cpu
from rayloom.devices.seeding import check_seed
from rayloom.editing.stored import Edited
from rayloom.methods.registry import checked_settings, find_preset
from rayloom.rendering.model import Capture, Model
from rayloom.rendering.volume import from_the_cpu
from rayloom.scenes.photos import Photos
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene
from rayloom.scenes.sizing import choose_shrink
from rayloom.training.budget import Budget, Tally, effort
from rayloom.training.runs import Run
from rayloom.training.scoring import remove_scores
from rayloom.training.starting import Plan
from rayloom.viewer.page import PAGE_FILE, page_of

_ANY_SIZE_SECONDS = 1e9  # A budget for which only memory limits the photos' size.

_Writer = Callable[[Model, Scene | Place | None, Output], Baked | Taught]


def bake(
    model: Model | Place,
    out: Place,
    *,
    to: Literal["snerg", "plenoctree", "kilonerf", "fastnerf"] = "snerg",
    codec: CodecName = "png",
    max_mb: float | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    preset: str | None = None,
    seed: int | None = None,
    scene: Scene | Place | None = None,
    visibility: bool = True,
    title: str | None = None,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
    **settings: Any,
) -> Baked | Taught:
    """Bake a model into a form that renders quickly, in the folder `out`.

    It is tuned for `seconds` on the training photos, which `scene` names if they have moved, or else on the model's own
    renders. The form "snerg" is sparse voxels, with an index.html that shows them with no other file. That page is at
    most `max_mb` megabytes; by default 40, and small enough for a phone. `visibility=False` also keeps what no training
    camera saw. The other forms take `steps`, a `seed`, a `preset`, and their own settings as further keywords.
    """
    folder = Path(out).expanduser()
    if to == "snerg":
        _refuse(to, {"steps": steps, "preset": preset, "seed": seed, **settings})
        recipe = Recipe(codec, max_mb, Recipe.seconds if seconds is None else seconds, visibility)
        write: _Writer = partial(_write_snerg, recipe, title)
    elif to in students.FORMS:
        chosen_codec, keep_unseen = None if codec == "png" else codec, None if visibility else True
        _refuse(to, {"codec": chosen_codec, "max_mb": max_mb, "title": title, "no_visibility": keep_unseen})
        write = partial(_write_student, to, _plan(to, seconds, steps, preset, seed or 0, settings))
    else:
        raise RayloomError(f"--to takes {', '.join(['snerg', *students.FORMS])}, not {to!r}.")
    with computing(device, threads):
        teacher = as_model(model)
        with output_folder(folder, "bake", force=force, inputs=inputs_of(teacher, scene)) as output:
            stay_on_the_cpu("The model is asked on the GPU, but fitting the bake")
            baked = write(teacher, scene, output)
    remove_scores(folder)
    return baked


def _refuse(form: str, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise RayloomError(f"--to {form} takes no --{name.replace('_', '-')}. Leave it out, or see --help.")


def _write_snerg(recipe: Recipe, title: str | None, model: Model, scene: Scene | Place | None, output: Output) -> Baked:
    output.reserve([RECORD_FILE, PAGE_FILE])
    baked = bake_snerg(_source(model, scene, wants_photos=recipe.seconds > 0), recipe)
    named = model.capture.scene or model.folder.resolve()
    named = named.parent if named.suffix in (".json", ".npy") else named
    write_bake(output.staging, baked)
    (output.staging / PAGE_FILE).write_bytes(page_of(baked, named.name if title is None else title))
    output.commit(RECORD_FILE)
    return open_baked(output.folder)


def _plan(
    form: str, seconds: float | None, steps: int | None, preset: str | None, seed: int, settings: Mapping[str, Any]
) -> Plan:
    """Checked, since a typing error should not have to wait for the photos."""
    kind = students.form_of(form)
    if preset is not None and preset not in kind.presets:
        raise RayloomError(f"--to {form} has no preset {preset!r}. It has: {', '.join(kind.presets)}.")
    check_seed(seed)
    checked_settings(kind, settings, f"--to {form}")
    budget = None if seconds is None and steps is None else Budget(seconds, steps)
    return Plan(kind, settings, budget, int(seed), preset=preset)


def _write_student(form: str, plan: Plan, model: Model, scene: Scene | Place | None, output: Output) -> Taught:
    output.reserve([students.RECORD_FILE])
    kind, space = students.form_of(form), model.space
    budget = plan.budget or Budget(kind.default_seconds)
    chosen = kind.defaults(space, effort(budget)) | find_preset(kind, plan.preset)(space) | dict(plan.settings)
    context = DistillationContext(_source(model, scene, wants_photos=True), budget, plan.seed, Tally())
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(plan.seed)
        student = kind.taught(context, checked_settings(kind, chosen, f"--to {form}")).eval()
    record = students.write_student(output.staging, form, student, context)
    output.commit(students.RECORD_FILE)
    return Taught(output.folder, record, student)


def _source(model: Model, scene: Scene | Place | None, wants_photos: bool) -> Source:
    if isinstance(model, Edited):  # Photos would show what was cropped away, and lack what was added.
        if scene is not None:
            raise RayloomError(f"{model.folder} is edited, so it is tuned on its own renders. Leave out --scene.")
        parts = [_with_field(part.source) for part in model.parts]
        blend = blend_of(model, [from_the_cpu(part.method) for part in parts])
        return Source(blend, model.capture, None, shrink=min(part.record.shrink for part in parts))
    model = _with_field(model)
    capture, record, photos = model.capture, model.record, None
    if isinstance(model, Run) and model.method.varies:  # The photos show other lights or instants.
        if scene is not None:
            raise RayloomError(
                f"{model.folder} is wild or moves, so it is tuned on its own renders. Leave out --scene."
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
            raise RayloomError(f"The view {name} is missing or has moved. Name the model's own scene with --scene.")
    views = [found[name].posed(camera.world_from_camera).downscaled(shrink) for name, camera in capture.train.items()]
    for_memory = choose_shrink(views, _ANY_SIZE_SECONDS, new_field=False)
    return Photos.load([view.downscaled(for_memory) for view in views])
