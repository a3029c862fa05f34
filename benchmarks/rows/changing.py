"""Changing light and passers-by (`--wild`), and a subject that moves (`--method deform`)."""

import time
from dataclasses import replace

import numpy as np

from benchmarks.harness import WORK, data, row, scratch


def perturbed(view, seed):
    """nerf_pl's recipe for an 800x800 view: a scale and an offset for each channel, and a square of ten stripes."""
    rng, image = np.random.default_rng(seed), view.pixels().copy()
    tinted = image[..., :3] * rng.uniform(0.8, 1.2, 3).astype("f4") + 255 * rng.uniform(-0.2, 0.2, 3).astype("f4")
    image[..., :3] = tinted.clip(0, 255)
    left, top = rng.integers(200, 400, 2)
    stripes = np.column_stack([rng.integers(256, size=(10, 3)), np.full(10, 255)])
    image[top : top + 200, left : left + 200] = stripes.repeat(20, 0)
    return replace(view, image=image)


def perturbed_lego():
    import rayloom

    scene = rayloom.load_scene(data("lego"))
    first, *others = scene.train
    return replace(scene, train=[first, *(perturbed(view, seed) for seed, view in enumerate(others))], source=None)


def trained_on_one_thread(name, scene, steps, **options):
    """The run, and its cells of a table. Processor time includes loading."""
    import rayloom

    began = time.process_time()
    run = rayloom.train(scene, scratch(name), steps=steps, threads=1, device="cpu", **options)
    return run, {"steps": steps, "CPU time (s)": round(time.process_time() - began)}


def scored(run, scene, **options):
    import rayloom

    scores = rayloom.evaluate(run, scene, lpips=False, **options)
    return {"PSNR (dB)": round(scores.psnr, 2), "SSIM": round(scores.ssim, 3)}


@row("wild-lego", needs=["lego"])
def wild_lego():
    """For equal times, since a wild step takes longer."""
    import rayloom

    scene, table = perturbed_lego(), []
    for name, wild in [("plain", False), ("`--wild`", True)]:
        run = rayloom.train(scene, scratch(f"wild-lego-{len(table)}"), seconds=30, wild=wild, device="cpu")
        table.append({"training": name, "time (s)": 30, "steps": run.record.tally.steps} | scored(run, scene))
    return table


@row("wild-statue", needs=["formats/colmap_statue"])
def wild_statue():
    """Also leaves statue.png in the work folder: unseen views, in the brightest photo's light and the darkest one's."""
    import rayloom
    from rayloom.scenes.images import write_png

    scene = rayloom.load_scene(data("formats/colmap_statue"), hold_out=8, downscale=2.5)
    run, cells = trained_on_one_thread("wild-statue", scene, 1200, wild=True)
    darkest, *_, brightest = sorted(scene.train, key=lambda view: view.pixels().mean())
    strips = [
        np.hstack([rayloom.render_view(run.under(photo.name), view.camera, threads=1).rgb for view in scene.test])
        for photo in (brightest, darkest)
    ]
    write_png(WORK / "statue.png", np.vstack(strips))
    return [
        {"light": "the first photo's"} | cells | scored(run, scene),
        {"light": "`--fit-light`, right halves"} | scored(run, scene, fit_light=True),
    ]


@row("deform-puppet")
def deform_puppet():
    from rayloom.scenes.puppet import puppet_scene

    scene, table = puppet_scene(), []
    for method, steps in [("hash", 1500), ("deform", 1500)]:
        run, cells = trained_on_one_thread(f"puppet-{method}", scene, steps, method=method)
        table.append({"method": f"`{method}`"} | cells | scored(run, scene))
    return table
