"""PlenOctrees and FastNeRF on real scenes. Budgets are in steps, on one thread."""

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
    from rayloom.devices.computing import computing

    run, folder = load(trained(scene)), scratch(f"{scene}-{form}")
    baking = rayloom("bake", run.folder, "--out", folder, "--to", form, "--steps", STEPS, "--threads", 1)
    with computing("cpu", 1):
        score, facts = scorer(run, scene), baking.result
        scores = {"teacher (dB)": score(run), "baked (dB)": score(load(folder))}
    sizes = {"resolution": facts["resolution"], "leaves": facts["leaves"], "size (MB)": round(facts["megabytes"])}
    return [{"scene": scene, "form": form} | scores | sizes | {"baking (GB)": round(baking.gigabytes, 1)}]


for form in ("plenoctree", "fastnerf"):
    for scene in ("fern", "bonsai"):
        row(f"tree-real-{scene}-{form}", needs=[scene])(partial(real_scene, scene, form))
