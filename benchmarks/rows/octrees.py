"""PlenOctrees and FastNeRF on real scenes, and stage by stage. Budgets are in steps, on one thread."""

from functools import partial

from benchmarks.harness import data, rayloom, row, scratch, trained
from benchmarks.rows.nerf import pixel_sample

STEPS = 600


def scorer(run, scene):
    """From a renderer to its mean PSNR on a sample of each test view's pixels."""
    import torch

    from rayloom import load_scene

    rays, truth = pixel_sample(load_scene(data(scene), hold_out=8).test, run.capture.test, run.space, 8192)

    @torch.no_grad()
    def score(model):
        parts = [model.render_rays(rays.pick(slice(at, at + 8192))) for at in range(0, len(rays.origins), 8192)]
        colours = torch.stack([part.over(torch.tensor(run.space.background)) for part in parts]).clamp(0, 1)
        return round(float(-10 * (colours - truth).square().mean((1, 2)).log10().mean()), 2)

    return score


def real_scene(scene, form):
    from rayloom import load
    from rayloom.api.machine import computing

    run, folder = load(trained(scene)), scratch(f"{scene}-{form}")
    baking = rayloom("bake", run.folder, "--out", folder, "--to", form, "--steps", STEPS, "--threads", 1)
    with computing("cpu", 1):
        score, facts = scorer(run, scene), baking.result
        scores = {"teacher (dB)": score(run), "baked (dB)": score(load(folder))}
    sizes = {"resolution": facts["resolution"], "leaves": facts["leaves"], "size (MB)": round(facts["megabytes"])}
    return [{"scene": scene, "form": form} | scores | sizes | {"baking (GB)": round(baking.gigabytes, 1)}]


def stages(form):
    import torch

    from rayloom import load, load_scene
    from rayloom.api.machine import computing
    from rayloom.baking.student_folder import FORMS
    from rayloom.baking.students import Lessons
    from rayloom.baking.teachers import Source
    from rayloom.scenes.photos import Photos
    from rayloom.training.loop import Budget, Tally

    run, kind = load(trained("lego")), FORMS[form]
    with computing("cpu", 1), torch.no_grad():
        torch.manual_seed(0)
        source = Source(run.method, run.capture, Photos.load(load_scene(data("lego")).train))
        lessons, score = Lessons(source, Budget(steps=STEPS), 0, Tally()), scorer(run, "lego")
        field = kind.untrained_field(lessons, kind.Settings(**kind.defaults(run.space, 60)))
        field.learn_from_teacher_and_photos(1 - field.settings.tuning)
        model = kind.extracted(field)
        scores = {"teacher (dB)": score(run), "networks (dB)": score(field), "tabulated (dB)": score(model)}
        return [{"form": form} | scores | {"tuned (dB)": score(model.tune(lessons))}]


for form in ("plenoctree", "fastnerf"):
    row(f"tree-stages-{form}", needs=["lego"])(partial(stages, form))
    for scene in ("fern", "bonsai"):
        row(f"tree-real-{scene}-{form}", needs=[scene])(partial(real_scene, scene, form))
