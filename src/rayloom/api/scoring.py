"""`evaluate`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from os import W_OK, access
from pathlib import Path
from typing import Literal

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model, inputs_of
from rayloom.api.refining import Alignment, scene_of
from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.base.records import write_record
from rayloom.base.store import BusyError, Output, is_vacant, output_folder
from rayloom.geometry.cameras import Camera, same_place
from rayloom.rendering.model import Model, at_time, shifted
from rayloom.rendering.rays import Renderer
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene, View
from rayloom.training.fitting_appearance import with_appearance_of
from rayloom.training.lpips import load_lpips, lpips_at_hand, lpips_installed
from rayloom.training.ranks import together
from rayloom.training.runs import Run
from rayloom.training.scoring import SCORES_FILE, Distance, Scores, score, scores_folders


def evaluate(
    model: Model | Place,
    scene: Scene | Place | None = None,
    *,
    hold_out: int | None = None,
    split: Literal["test", "train"] = "test",
    out: Place | None = None,
    lpips: bool | None = None,
    refine_poses: bool | None = None,
    fit_light: bool = False,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Scores:
    """Score a model on the test views of `scene`, which by default is the folder that it was trained from.

    Pictures of truth, render and error go to `out`, or to a new folder in the model's. LPIPS is scored if its
    weights are on this machine; `lpips=True` downloads them. If the model refined its poses, the scene is aligned to
    them. Then, or with `refine_poses`, each test view is scored from the pose that suits the model best. With
    `fit_light`, a wild run takes each view's light from its left half, and only the right half is scored.
    """
    with computing(device, threads), together() as ranks, ExitStack() as stack:
        model = as_model(model)
        read = partial(load_scene, downscale=model.capture.downscale)
        alignment = Alignment.of(model, scene := scene_of(model, scene, "Scoring", read).holding_out(hold_out))
        views = _views(model, scene, split, alignment)
        refining = bool(model.capture.given) and split == "test" if refine_poses is None else refine_poses
        output = None
        if ranks.leads and out:
            inputs, names = inputs_of(model, scene), [SCORES_FILE, *(f"{view.name}.png" for view in views)]
            place = output_folder(Path(out).expanduser(), "scores", force=force, inputs=inputs, names=names)
            output = stack.enter_context(place)
        elif ranks.leads:
            output = _unused_output(model.folder, stack)
        refine, relight = alignment.registered if refining else None, _relighting(model) if fit_light else None
        scores = score(model, views, _lpips(lpips), output.staging if output else None, ranks, refine, relight)
        scores = scores.model_copy(update={"pictures": output and output.folder, "pose_errors": alignment.errors})
        if output:
            write_record(output.staging / SCORES_FILE, scores)
            output.commit(SCORES_FILE)
    return scores


def _relighting(model: Model) -> Callable[[View], Renderer]:
    if not (isinstance(model, Run) and "appearance" in model.method.photo_corrections):
        raise RayloomError(f"{model.folder} has only one light. Leave out --fit-light, or train with --wild.")
    return lambda view: with_appearance_of(at_time(model.method, view.time), view)


def _views(model: Model, scene: Scene, split: str, alignment: Alignment) -> Sequence[View]:
    capture = model.capture
    if split not in ("test", "train"):
        raise RayloomError(f"--split takes test or train, not {split!r}.")
    if split == "train":
        views = [_sized(alignment.trained(view), capture.train) for view in scene.train if view.name in capture.train]
    else:
        views = [view for view in scene.test or scene.train if scene.test or view.name in capture.test]
        _check_unseen(views, alignment)
        views = [alignment.carried(_sized(view, capture.test, any_pose=bool(capture.given))) for view in views]
    if not views:
        raise RayloomError(
            f"The scene has no {split} views for {model.folder}. "
            "Train with --hold-out 8 to keep some back, or score the training views with --split train."
        )
    if not capture.train_times:  # A model that moves all the same counts time in frames.
        numbers = capture.instants(split)
        views = [replace(view, time=numbers.get(view.name)) for view in views]
    return [replace(view, camera=shifted(view.camera, capture.shift)) for view in views]


def _sized(view: View, cameras: dict[str, Camera], *, any_pose: bool = False) -> View:
    """`view` no larger than the model knew it."""
    known = cameras.get(view.name)
    if known is None or known.width >= view.camera.width or not (any_pose or same_place(known, view.camera)):
        return view
    return replace(view.downscaled(1), camera=view.camera.resized(known.width, known.height))


def _check_unseen(views: Sequence[View], alignment: Alignment) -> None:
    seen = [view.name for view in views if alignment.was_trained_on(view)]
    if seen:
        raise RayloomError(
            f"{len(seen)} of these test views, such as {seen[0]}, were trained on, so their score would flatter. "
            "Train and score with the same --hold-out, or use --split train."
        )


def _unused_output(model: Path, stack: ExitStack) -> Output | None:
    if access(model, W_OK):
        for folder in filter(is_vacant, scores_folders(model)):
            with suppress(BusyError):
                return stack.enter_context(output_folder(folder, "scores", force=False))
    log.info("%s is read-only, so no pictures are kept. --out names a place for them.", model)
    return None


def _lpips(wanted: bool | None) -> Distance | None:
    if wanted or (wanted is None and lpips_at_hand()):
        return load_lpips()
    if wanted is None and lpips_installed():
        log.info("Scoring without LPIPS. --lpips downloads its weights (530 MB), once.")
    return None
