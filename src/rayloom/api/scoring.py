"""`evaluate`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from os import W_OK, access
from pathlib import Path
from typing import Literal

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model
from rayloom.base.errors import RayloomError
from rayloom.base.files import check_vacant, new_folder, write_atomically
from rayloom.base.progress import log
from rayloom.geometry.cameras import Camera, same_place
from rayloom.rendering.model import Capture, Model, shifted
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene, View
from rayloom.training.lpips import load_lpips, lpips_installed
from rayloom.training.ranks import together
from rayloom.training.scoring import Distance, Scores, score


def evaluate(
    model: Model | Place,
    scene: Scene | Place | None = None,
    *,
    hold_out: int | None = None,
    split: Literal["test", "train"] = "test",
    out: Place | None = None,
    lpips: bool | None = None,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Scores:
    """Score a model on the test views of `scene`, which by default is the folder that it was trained from.

    Pictures of truth, render and error go to `out`, or to a new folder in the model's. LPIPS is scored if its extra
    is installed, unless `lpips` says otherwise.
    """
    with computing(device, threads), together() as ranks:
        model = as_model(model)
        views = _views(model, _scene(model, scene, hold_out), split)
        folder = (Path(out).expanduser() if out else _unused_folder(model.folder)) if ranks.leads else None
        if folder:
            check_vacant(folder, force=force)
        distance = _lpips(lpips)
        with new_folder(folder) if folder else nullcontext() as pictures:
            scores = score(model, views, distance, pictures, ranks).model_copy(update={"pictures": folder})
            if pictures:
                write_atomically(pictures / "scores.json", scores.model_dump_json(indent=1).encode())
    return scores


def _scene(model: Model, scene: Scene | Place | None, hold_out: int | None) -> Scene:
    if isinstance(scene, Scene):
        return scene.holding_out(hold_out)
    path = scene or model.capture.scene
    if path is None or (scene is None and not Path(path).exists()):
        fault = f"{path} is gone" if path else f"{model.folder} was trained from arrays, or moved by an edit"
        raise RayloomError(f"Scoring needs the photos, but {fault}. Name the scene with --scene.")
    return load_scene(Path(path), downscale=model.capture.downscale, hold_out=hold_out)


def _views(model: Model, scene: Scene, split: str) -> Sequence[View]:
    capture = model.capture
    if split not in ("test", "train"):
        raise RayloomError(f"--split takes test or train, not {split!r}.")
    if split == "train":
        views = [_sized(view, capture.train) for view in scene.train if view.name in capture.train]
    else:
        views = [
            _sized(view, capture.test) for view in scene.test or scene.train if scene.test or view.name in capture.test
        ]
        _check_unseen(views, capture)
    if not views:
        raise RayloomError(
            f"The scene has no {split} views for {model.folder}. "
            "Train with --hold-out 8 to keep some back, or score the training views with --split train."
        )
    return [replace(view, camera=shifted(view.camera, capture.shift)) for view in views]


def _sized(view: View, cameras: dict[str, Camera]) -> View:
    """`view` no larger than the model knew it."""
    known = cameras.get(view.name)
    if known is None or known.width >= view.camera.width or not same_place(known, view.camera):
        return view
    return replace(view.downscaled(1), camera=view.camera.resized(known.width, known.height))


def _check_unseen(views: Sequence[View], capture: Capture) -> None:
    seen = [
        view.name for view in views if view.name in capture.train and same_place(view.camera, capture.train[view.name])
    ]
    if seen:
        raise RayloomError(
            f"{len(seen)} of these test views, such as {seen[0]}, were trained on, so their score would flatter. "
            "Train and score with the same --hold-out, or use --split train."
        )


def _unused_folder(parent: Path) -> Path | None:
    if not access(parent, W_OK):
        log.info("%s is read-only, so no pictures are kept. --out names a place for them.", parent)
        return None
    return next(path for n in count(1) if not (path := parent / ("eval" if n == 1 else f"eval-{n}")).exists())


def _lpips(wanted: bool | None) -> Distance | None:
    if wanted is not None or not lpips_installed():
        return load_lpips() if wanted else None
    try:
        return load_lpips()
    except RayloomError as error:
        log.warning("Scoring without LPIPS. %s", error)
        return None
