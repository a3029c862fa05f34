from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import rayloom
from rayloom.base.shell import quoted
from rayloom.cli.options import Device, Force, Json, Threads, next_steps, parsed_settings, show


def train(
    folder: Path,
    /,
    *settings: Annotated[str, Parameter(allow_leading_hyphen=True)],
    out: Path,
    kind: Literal["maml", "reptile", "vae", "sharf"] | None = None,
    task: Literal["image", "ct", "object", "place"] | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    hold_out: int | None = None,
    downscale: float = 1,
    seed: int = 0,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Learn a prior for a class of pictures, CT slices or objects, or for one place in changing light.

    Parameters
    ----------
    folder
        It holds a picture, a slice or a scene for each member, or is the one scene of a place.
    settings
        Further flags: --inner-steps, --inner-rate, --inner-batch, --outer-rate, --tasks, --fit-steps, --width.
        vae and sharf: --voxels, --code. vae: --channels, --noise, --beta. sharf: --no-meshes, --no-scaffold.
    out
        The file to write.
    kind
        By default maml for pictures and slices, and reptile for scenes. Both learn a start. For a class of scenes, vae
        (NeRF-VAE) learns to infer a member in one pass, and sharf (ShaRF) to find its shape and appearance.
    task
        Pass ct for slices that are stored as pictures. The others are told by what the folder holds.
    seconds
        Learning time, without loading and compiling. By default 60.
    steps
        A budget in outer steps instead. With the same seed, such a prior repeats.
    hold_out
        place: leave every K-th photo out.
    downscale
        Divide each side of every image by this.
    seed
        Seeds the weights and the tasks.
    """
    options = {name: value for name, value in locals().items() if name not in ("folder", "settings", "as_json")}
    facts = rayloom.train_prior(folder, **options, **parsed_settings(settings, rayloom.train_prior)).facts()
    when = f" after {facts['inner_steps']} inner steps" if "inner_steps" in facts else ""
    text = (
        f"Learnt {facts['steps']:,} steps in {facts['seconds']:.0f} s. "
        f"Its tasks reach {facts['adapted_psnr']:.1f} dB{when}.\n"
        f"Next: rayloom prior fit {quoted(out)} INPUT --out DIR"
    )
    show({"out": out} | facts, as_json, text)


def fit(
    prior: Path,
    source: Annotated[Path, Parameter(name="INPUT")],
    /,
    *,
    out: Path,
    steps: int | None = None,
    learning_rate: float | None = None,
    views: str | None = None,
    appearance: Path | None = None,
    sample: bool = False,
    hold_out: int | None = None,
    downscale: float | None = None,
    angles: Path | None = None,
    size: int | None = None,
    projections: int | None = None,
    seed: int = 0,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Adapt a prior to a new picture, scan, object or light, in a few steps.

    Parameters
    ----------
    prior
        The file that `rayloom prior train` wrote.
    source
        A picture or a scan, as for `rayloom fit`. Or a scene's folder, or one photo in it.
    out
        The folder to make. For a scene it is a model like any other.
    steps
        By default the prior's own: 2 for a picture, 100 for a scan or an object, 50 for a light. A vae
        needs none, and any that it is given refine what it inferred.
    learning_rate
        By default the one that the prior was learnt for.
    views
        Scenes: the names of the only views to adapt to, with commas between them. The others can then test.
    appearance
        sharf: another scene, or one posed photo, whose colours the model gets.
    sample
        vae: draw the model from the posterior, in place of its mean.
    hold_out
        Keep one in K of the pixels, projections or views for the score.
    downscale
        Divide each side of every image by this.
    angles
        ct: a .npy or text file with the sinogram's angles.
    size
        ct: the slice's side in pixels. By default, the number of detectors.
    projections
        ct: how many to simulate from a picture. By default 20.
    seed
        Seeds the choice of rays.
    """
    result = rayloom.fit_prior(**{name: value for name, value in locals().items() if name != "as_json"})
    if hasattr(result, "facts"):
        facts = result.facts()
        text = f"PSNR {facts['psnr']:.2f} dB on {facts['scored_on']}, after {facts['steps']:,} steps."
        show({"out": out} | facts, as_json, f"{text} See {out / 'comparison.png'}.")
        return
    capture, tally = result.capture, result.record.tally
    facts = {"steps": tally.steps, "seconds": tally.seconds, "train_views": len(capture.train)}
    pictures = [str(path) for path in (out / "preview.png", out / "uncertainty.png") if path.exists()]
    text = (
        f"Adapted to {len(capture.train)} of the views in {tally.steps:,} steps. See {' and '.join(pictures)}.\n"
        f"{next_steps(out, bool(capture.test))}"
    )
    show({"out": out, **facts, "test_views": len(capture.test)}, as_json, text)


def sample(
    prior: Path, /, *, out: Path, seed: int = 0, threads: Threads = None, force: Force = False, as_json: Json = False
) -> None:
    """Draw a new member of the class from a vae or a sharf prior.

    Parameters
    ----------
    prior
        The file that `rayloom prior train` wrote.
    out
        The folder to make. It is a model like any other.
    seed
        Another seed gives another member.
    """
    rayloom.sample_prior(prior, out, seed=seed, force=force, threads=threads)
    advice = f"rayloom render {quoted(out)} --cameras orbit --out orbit.mp4"
    text = f"Drew a member. See {out / 'preview.png'}.\nNext: {advice}"
    show({"out": out, "seed": seed}, as_json, text)


def generate(
    name: Annotated[Literal["faces", "phantoms", "chairs", "lights"], Parameter(name="CLASS")],
    /,
    *,
    out: Path,
    count: int | None = None,
    size: int = 64,
    views: int = 16,
    seed: int = 0,
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a generated class to try priors on.

    Parameters
    ----------
    name
        Cartoon faces, CT phantoms, a scene for each chair, or one scene of a loom in changing light.
    out
        The folder to make.
    count
        By default 1,000 pictures, 200 chairs or 60 lights.
    size
        Pixels a side.
    views
        Of each chair.
    seed
        Another seed gives other members.
    """
    rayloom.generate_class(**{flag: value for flag, value in locals().items() if flag != "as_json"})
    advice = f"rayloom prior train {quoted(out)}{' --task ct' * (name == 'phantoms')} --out PRIOR"
    show({"out": out, "generated": name}, as_json, f"Wrote generated {name} to {out}.\nNext: {advice}")
