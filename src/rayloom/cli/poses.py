from dataclasses import asdict
from pathlib import Path

import rayloom
from rayloom.cli.options import Force, Json, OwnMethod, Threads, show


def poses(
    input: Path,
    /,
    *,
    out: Path,
    size: int = 1600,
    frames: int | None = None,
    scene: Path | None = None,
    method: OwnMethod = None,
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Find where the camera was, and write a scene. Run it again to continue after an interruption.

    Parameters
    ----------
    input
        A folder of photos, or a video. Or a model trained with --refine-poses, to export its cameras.
    out
        The scene's folder.
    size
        The longest side of the scene's images, in pixels. Larger ones are shrunk.
    frames
        The most frames to take from a video. By default 40 to 200, by how far the camera moves.
    scene
        For a model: its photos, if they have moved.
    """
    from rayloom.base.records import MODEL_FILES
    from rayloom.capture.folder import PICTURE

    if any((input.expanduser() / name).is_file() for name in MODEL_FILES):
        written = rayloom.export_poses(
            rayloom.load(input, method=method), out, scene=scene, force=force, threads=threads
        )
        facts = {"out": out, "train_views": len(written.train), "test_views": len(written.test)}
        show(facts, as_json, f"The scene, with the refined poses: {out}")
        return
    if scene or method:
        raise rayloom.RayloomError(f"{input} is not a model, so --scene and --method do not apply. Leave them out.")
    report = rayloom.estimate_poses(input, out, size=size, frames=frames, force=force, threads=threads)
    show({"out": out} | asdict(report), as_json, f"{report}\nThe scene: {out}\nThe report: {out / PICTURE}")
