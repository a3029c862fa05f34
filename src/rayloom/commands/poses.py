from dataclasses import asdict
from pathlib import Path
from typing import Any

import rayloom
from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.records import holds_model
from rayloom.capture.estimate import LONGEST_SIDE
from rayloom.capture.folder import PICTURE
from rayloom.capture.report import CaptureReport
from rayloom.commands.options import Force, OwnMethod, Threads
from rayloom.commands.printing import Show
from rayloom.scenes.scene import Scene


def poses(
    input: Place,
    out: Place,
    *,
    size: int = LONGEST_SIDE,
    frames: int | None = None,
    scene: Scene | Place | None = None,
    method: OwnMethod = None,
    force: Force = False,
    threads: Threads = None,
) -> CaptureReport | Scene:
    """Find where the camera was, and write a scene. Run it again to continue after an interruption.

    Args:
        input: A folder of photos, or a video. Or a model trained with `refine_poses=True`, to export its cameras.
        out: The scene's folder.
        size: The longest side of the scene's images, in pixels. Larger ones are shrunk.
        frames: The most frames to take from a video. By default 40 to 200, by how far the camera moves.
        scene: For a model: its photos, if they have moved.

    It calls `estimate_poses`, or for a model `export_poses`. Only the latter imports PyTorch.
    """
    if holds_model(Path(input).expanduser()):
        return rayloom.export_poses(input, out, scene=scene, method=method, force=force, threads=threads)
    if scene or method:
        raise RayloomError(f"{input} is not a model, so `scene=` and `method=` do not apply. Leave them out.")
    return rayloom.estimate_poses(input, out, size=size, frames=frames, force=force, threads=threads)


def report(result: CaptureReport | Scene, show: Show, /, out: Path, **_: Any) -> None:
    if isinstance(result, Scene):
        facts = {"out": out, "train_views": len(result.train), "test_views": len(result.test)}
        show(facts, f"The scene, with the refined poses: {out}")
    else:
        show({"out": out} | asdict(result), f"{result}\nThe scene: {out}\nThe report: {out / PICTURE}")
