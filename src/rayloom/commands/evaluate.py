from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from os import W_OK, access
from pathlib import Path
from typing import Any, Literal

from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.progress import log
from rayloom.base.records import write_record
from rayloom.base.store import BusyError, Output, is_vacant, output_folder
from rayloom.commands.options import Device, Force, HoldOut, Light, OwnMethod, Skip, Terminate, Threads, Time
from rayloom.commands.printing import Show
from rayloom.devices.computing import computing
from rayloom.geometry.cameras import Camera, same_place
from rayloom.models.inputs import inputs_of, scene_of
from rayloom.models.opening import as_model
from rayloom.rendering.model import Model, Renderer, at_time, shifted
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene, View
from rayloom.training.alignment import Alignment
from rayloom.training.fitting_appearance import with_appearance_of
from rayloom.training.lpips import load_lpips, lpips_at_hand, lpips_installed
from rayloom.training.ranks import together
from rayloom.training.runs import Run
from rayloom.training.scoring import SCORES_FILE, Distance, Scores, score, scores_folders


def evaluate(
    model: Model | Place,
    scene: Scene | Place | None = None,
    *,
    hold_out: HoldOut = None,
    split: Literal["test", "train"] = "test",
    downscale: float = 1,
    out: Place | None = None,
    lpips: bool | None = None,
    refine_poses: bool | None = None,
    fit_light: bool = False,
    skip: Skip = None,
    terminate: Terminate = None,
    light: Light = None,
    time: Time = None,
    method: OwnMethod = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
) -> Scores:
    """Score a model on views that it was not trained on: PSNR, SSIM and LPIPS.

    Args:
        model: A run, or a baked or edited model.
        scene: The photos. By default, the folder that the model was trained from. It is aligned to refined poses.
        split: Which views to score.
        downscale: Divide each side of the views by this too. Scores at different sizes do not compare.
        out: A folder for pictures of truth, render and error. By default, a new one in the model's.
        lpips: Download its weights (530 MB) if need be. It needs the extra lpips. By default, scored once they are
            here.
        refine_poses: Score each view from the pose that suits the model best. By default, if it refined its own.
        fit_light: For a wild run: fit each view's appearance embedding to its left half, and score its right half.
    """
    with computing(device, threads), together() as ranks, ExitStack() as stack:
        model = as_model(model, method=method, light=light, time=time, skip=skip, terminate=terminate)
        read = partial(load_scene, downscale=model.capture.downscale)
        alignment = Alignment.of(model, scene := scene_of(model, scene, "Scoring", read).holding_out(hold_out))
        views = Scene(_views(model, scene, split, alignment)).downscaled(downscale).train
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
        if downscale != 1:
            scores.protocol += f", sides divided by {downscale:g}"
        if output:
            write_record(output.staging / SCORES_FILE, scores)
            output.commit(SCORES_FILE)
    return scores


def report(scores: Scores, show: Show, /, **_: Any) -> None:
    rows: list[tuple[str, Any]] = [*((row.name, row) for row in scores.per_view), (f"mean of {scores.views}", scores)]
    width = max(len(name) for name, _ in rows)
    lines = [f"{'view':{width}}   PSNR    SSIM{'   LPIPS' * (scores.lpips is not None)}"]
    for name, row in rows:
        lpips = "" if row.lpips is None else f"  {row.lpips:.4f}"
        lines.append(f"{name:{width}}  {row.psnr:5.2f}  {row.ssim:.4f}{lpips}")
    lines.append(f"{scores.frame_seconds:.3f} s a frame. Protocol: {scores.protocol}.")
    if errors := scores.pose_errors:
        lines.append(
            f"With the frames aligned, the refined training cameras differ from this scene's by {errors.degrees:.3f} "
            f"degrees (at most {errors.worst_degrees:.3f}) and {errors.distance:.3g} units."
        )
    lines += [f"Truth, render and error: {scores.pictures}"] * bool(scores.pictures)
    show(scores.model_dump(mode="json"), "\n".join(lines))


def _relighting(model: Model) -> Callable[[View], Renderer]:
    if not (isinstance(model, Run) and "appearance" in model.method.photo_corrections):
        raise RayloomError(f"{model.folder} has only one light. Leave out `fit_light=True`, or train with `wild=True`.")
    return lambda view: with_appearance_of(at_time(model.method, view.time), view)


def _views(model: Model, scene: Scene, split: str, alignment: Alignment) -> Sequence[View]:
    capture = model.capture
    if split not in ("test", "train"):
        raise RayloomError(f"`split=` takes test or train, not {split!r}.")
    if split == "train":
        views = [_sized(alignment.trained(view), capture.train) for view in scene.train if view.name in capture.train]
    else:
        views = [view for view in scene.test or scene.train if scene.test or view.name in capture.test]
        _check_unseen(views, alignment)
        views = [alignment.carried(_sized(view, capture.test, any_pose=bool(capture.given))) for view in views]
    if not views:
        raise RayloomError(
            f"The scene has no {split} views for {model.folder}. "
            "Train with `hold_out=8` to keep some back, or score the training views with `split='train'`."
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
            "Train and score with the same `hold_out=`, or use `split='train'`."
        )


def _unused_output(model: Path, stack: ExitStack) -> Output | None:
    if access(model, W_OK):
        for folder in filter(is_vacant, scores_folders(model)):
            with suppress(BusyError):
                return stack.enter_context(output_folder(folder, "scores", force=False))
    log.info("%s is read-only, so no pictures are kept. `out=` names a place for them.", model)
    return None


def _lpips(wanted: bool | None) -> Distance | None:
    if wanted or (wanted is None and lpips_at_hand()):
        return load_lpips()
    if wanted is None and lpips_installed():
        log.info("Scoring without LPIPS. `lpips=True` downloads its weights (530 MB), once.")
    return None
