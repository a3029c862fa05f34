from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import rayloom
from rayloom.cli.options import Device, Force, HoldOut, Json, Port, Threads, next_steps, parsed_settings, show


def train(
    scene: Path,
    /,
    *settings: Annotated[str, Parameter(allow_leading_hyphen=True)],
    out: Path,
    method: str | None = None,
    preset: str | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    hold_out: HoldOut = None,
    downscale: float | None = None,
    seed: int | None = None,
    space: Literal["object", "forward", "unbounded"] | None = None,
    refine_poses: Annotated[bool, Parameter(show_default=False)] = False,
    prior: Path | None = None,
    wild: Annotated[bool, Parameter(show_default=False)] = False,
    resume: Annotated[bool, Parameter(show_default=False)] = False,
    view: Annotated[bool, Parameter(show_default=False)] = False,
    port: Port = 8080,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Train a radiance field on a folder of posed images.

    Parameters
    ----------
    scene
        The folder, in any supported layout.
    settings
        The method's own, as further flags: --learning-rate 0.02, --no-skip. `rayloom info RUN` lists them.
    out
        The run folder to make.
    method
        hash (the default), nerf, nsvf, deform for a subject that moves, or module:Name for a method of your own.
    preset
        A named choice of the method's settings. nerf, nsvf and deform have paper.
    seconds
        Training time in total, without loading and compiling. By default 60 to 180, to suit the scene.
    steps
        A budget in steps instead. With the same seed and threads, such a run repeats exactly.
    downscale
        Divide each side of every image by this.
    seed
        Seeds all that is random. By default 0.
    space
        Overrule the type of scene that was found.
    refine_poses
        Correct the cameras' poses while training. `rayloom poses RUN` exports them.
    prior
        Start from this file of `rayloom prior train`.
    wild
        For photos in changing light, or with passers-by. `render --light` then chooses a photo's light.
    resume
        Go on with the run in --out. A larger budget extends it.
    view
        Watch in the browser. While one is open, it takes up to a quarter of the time.
    """
    run = rayloom.train(
        scene,
        out,
        method=method,
        preset=preset,
        seconds=seconds,
        steps=steps,
        hold_out=hold_out,
        downscale=downscale,
        seed=seed,
        space=space,
        prior=prior,
        resume=resume,
        view=view,
        port=port,
        force=force,
        device=device,
        threads=threads,
        **parsed_settings([*settings, *["--refine-poses"] * refine_poses, *["--wild"] * wild], rayloom.train),
    )
    tally = run.record.tally
    text = f"Trained {tally.steps:,} steps in {tally.seconds:.0f} s. See {out / 'preview.png'}.\n"
    text += next_steps(out, bool(run.capture.test), method if method and ":" in method else None)
    show({"run": out} | tally.model_dump(exclude={"next_rays"}), as_json, text)
