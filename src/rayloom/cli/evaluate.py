from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import rayloom
from rayloom.cli.options import Device, Force, HoldOut, Json, Light, OwnMethod, Skip, Terminate, Threads, Time, show


def evaluate(
    model: Path,
    /,
    *,
    scene: Path | None = None,
    hold_out: HoldOut = None,
    split: Literal["test", "train"] = "test",
    out: Path | None = None,
    lpips: Annotated[bool | None, Parameter(negative="--no-lpips")] = None,
    refine_poses: Annotated[bool | None, Parameter(negative="--no-refine-poses")] = None,
    skip: Skip = None,
    terminate: Terminate = None,
    fit_light: Annotated[bool, Parameter(show_default=False)] = False,
    light: Light = None,
    time: Time = None,
    method: OwnMethod = None,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Score a model on views that it was not trained on: PSNR, SSIM and LPIPS.

    Parameters
    ----------
    model
        A run folder.
    scene
        The photos. By default, the folder that the model was trained from.
    split
        Which views to score.
    out
        A folder for pictures of truth, render and error. By default, a new one in the model's.
    lpips
        Download its weights (530 MB) if need be. It needs the extra lpips. By default, scored once they are here.
    refine_poses
        Score each view from the pose that suits the model best. By default, if it was trained with --refine-poses.
    fit_light
        For a --wild run: take each view's light from its left half, and score its right half.
    """
    scores = rayloom.evaluate(
        rayloom.load(model, light=light, time=time, method=method, skip=skip, terminate=terminate, threads=threads),
        scene,
        hold_out=hold_out,
        split=split,
        out=out,
        lpips=lpips,
        refine_poses=refine_poses,
        fit_light=fit_light,
        force=force,
        device=device,
        threads=threads,
    )
    rows: list[tuple[str, Any]] = [*((row.name, row) for row in scores.per_view), (f"mean of {scores.views}", scores)]
    width = max(len(name) for name, _ in rows)
    lines = [f"{'view':{width}}   PSNR    SSIM{'   LPIPS' * (scores.lpips is not None)}"]
    for name, row in rows:
        lines.append(
            f"{name:{width}}  {row.psnr:5.2f}  {row.ssim:.4f}" + ("" if row.lpips is None else f"  {row.lpips:.4f}")
        )
    lines.append(f"{scores.frame_seconds:.3f} s a frame. Protocol: {scores.protocol}.")
    if errors := scores.pose_errors:
        lines.append(
            f"With the frames aligned, the refined training cameras differ from this scene's by {errors.degrees:.3f} "
            f"degrees (at most {errors.worst_degrees:.3f}) and {errors.distance:.3g} units."
        )
    lines += [f"Truth, render and error: {scores.pictures}"] * bool(scores.pictures)
    show(scores.model_dump(mode="json"), as_json, "\n".join(lines))
