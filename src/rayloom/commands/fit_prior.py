from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rayloom.base.errors import RayloomError, explained
from rayloom.base.files import Place
from rayloom.commands.fit import fit
from rayloom.commands.options import Device, Force, Threads
from rayloom.commands.printing import Show, next_steps
from rayloom.devices.choice import stay_on_the_cpu
from rayloom.devices.computing import computing
from rayloom.devices.seeding import check_seed
from rayloom.models.inputs import inputs_of
from rayloom.rendering.model import Capture
from rayloom.research.priors.adapting import adapted_run, is_photo, scene_of_photo, with_views
from rayloom.research.priors.starts.fields import ON_THE_CPU, FieldStart
from rayloom.research.priors.stored import Prior, as_prior
from rayloom.research.signals.results import COMPARISON_FILE
from rayloom.research.signals.stored import Fit
from rayloom.scenes.images import write_png
from rayloom.scenes.scene import Scene
from rayloom.training import runs
from rayloom.training.runs import Run
from rayloom.training.sessions import commit_finished, write_preview
from rayloom.training.starting import read_scene


def fit_prior(
    prior: Prior | Place,
    source: Scene | Place | Any,
    out: Place | None = None,
    *,
    steps: int | None = None,
    learning_rate: float | None = None,
    views: str | Sequence[str] | None = None,
    appearance: Scene | Place | None = None,
    sample: bool = False,
    hold_out: int | None = None,
    downscale: float | None = None,
    angles: Place | Any = None,
    size: int | None = None,
    projections: int | None = None,
    seed: int = 0,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
) -> Fit | Run:
    """Adapt a prior to a new picture, scan, object or light, in a few steps.

    Args:
        prior: The file that `rayloom prior train` wrote.
        source: A picture or a scan, as for `fit`. Or a scene's folder, or one photo in it.
        out: The folder to make. For a scene it is a model like any other, and a vae leaves uncertainty.png in it.
        steps: By default the prior's own: 2 for a picture, 100 for a scan or an object, 50 for a light. A vae needs
            none, and any that it is given refine what it inferred.
        learning_rate: By default the one that the prior was learnt for.
        views: Scenes: the names of the only views to adapt to, with commas between them. The others can then test.
        appearance: sharf: another scene, or one posed photo, whose colours the model gets.
        sample: vae: draw the model from the posterior, in place of its mean.
        hold_out: Keep one in K of the pixels, projections or views for the score.
        downscale: Divide each side of every image by this.
        angles: ct: a .npy or text file with the sinogram's angles.
        size: ct: the slice's side in pixels. By default, the number of detectors.
        projections: ct: how many to simulate from a picture. By default 20.
        seed: Seeds the choice of rays.

    For a picture or a scan the result is that of `fit`, and `out` may be left out.
    """
    check_seed(seed)
    opened, asked = as_prior(prior), {"fit_steps": steps, "inner_rate": learning_rate}
    own = opened.record.recipe
    for flag, kind, given in (("appearance", "sharf", appearance is not None), ("sample", "vae", sample)):
        if given and opened.record.kind != kind:
            raise RayloomError(
                f"`{flag}=` needs a prior of the kind {kind}, and {opened.name} is {opened.record.kind}."
            )
    with explained("`steps=` must be 0 or more, and `learning_rate=` more than 0"):
        recipe = own.model_validate(dict(own) | {name: value for name, value in asked.items() if value is not None})
    opened = replace(opened, record=opened.record.model_copy(update={"recipe": recipe}))
    start, scan = opened.record.start, {"angles": angles, "size": size, "projections": projections}
    unused = scan if isinstance(start, FieldStart) else {"views": views}
    if stray := [name for name, value in unused.items() if value is not None]:
        raise RayloomError(f"{opened.name} is for the task {start.task}, which has no `{stray[0]}=`. Leave it out.")
    if not isinstance(start, FieldStart):
        shared: dict[str, Any] = {"seed": seed, "force": force, "device": device, "threads": threads, **scan}
        shared |= {"hold_out": hold_out, "downscale": downscale}
        return fit(start.task, source, out, prior=opened, steps=0, **shared)
    if out is None:
        raise RayloomError("A scene's model needs a folder. Give `out=`.")
    with runs.run_output(folder := Path(out).expanduser(), force=force) as output, computing(device, threads):
        stay_on_the_cpu(ON_THE_CPU)
        scene, capture = _posed(source, start, views, 1 if downscale is None else downscale, hold_out)
        looks = None if appearance is None else _posed(appearance, start, None, downscale or 1, None)[0]
        output.protect(inputs_of(scene, looks))
        run, _, uncertainty = adapted_run(opened, scene, capture, folder, seed, {}, looks=looks, sample=sample)
        if uncertainty:
            write_png(output.staging / runs.UNCERTAINTY_FILE, uncertainty())
        write_preview(output.staging, run)
        commit_finished(output, run)
    return run


def report(result: Fit | Run, show: Show, /, out: Path, **_: Any) -> None:
    if isinstance(result, Fit):
        facts = result.facts()
        text = f"PSNR {facts['psnr']:.2f} dB on {facts['scored_on']}, after {facts['steps']:,} steps."
        show({"out": out} | facts, f"{text} See {out / COMPARISON_FILE}.")
        return
    capture, counters = result.capture, result.record.tally
    facts = {"steps": counters.steps, "seconds": counters.seconds, "train_views": len(capture.train)}
    pictures = [str(path) for path in (out / "preview.png", out / runs.UNCERTAINTY_FILE) if path.expanduser().exists()]
    text = f"Adapted to {len(capture.train)} of the views in {counters.steps:,} steps. See {' and '.join(pictures)}."
    show({"out": out, **facts, "test_views": len(capture.test)}, f"{text}\n{next_steps(out, bool(capture.test))}")


def load_prior(path: Place) -> Prior:
    """Open the file that `train_prior` wrote."""
    return as_prior(path)


def _posed(
    source: Scene | Place, start: FieldStart, views: str | Sequence[str] | None, downscale: float, hold_out: int | None
) -> tuple[Scene, Capture]:
    if not isinstance(source, Scene) and is_photo(photo := Path(source).expanduser()):
        scene = scene_of_photo(photo, start, downscale)
        path = scene.source
    else:
        scene, capture = read_scene(source, downscale, hold_out)
        path = capture.scene
    if views is not None:
        scene = with_views(scene, views.split(",") if isinstance(views, str) else views)
    return scene, Capture.of(scene, path, downscale, hold_out)
