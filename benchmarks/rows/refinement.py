"""`--refine-poses`: how far off poses may be, and what refining them costs."""

import statistics
import time
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.harness import data, row, scratch


def shaken(scene, degrees, units, seed=0):
    """Each training camera turned by so many degrees and moved by so many units, in random directions."""
    from scipy.spatial.transform import Rotation

    rng, views = np.random.default_rng(seed), []
    for view in scene.train:
        axis, way = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
        pose = view.camera.world_from_camera.copy()
        pose[:3, :3] = pose[:3, :3] @ Rotation.from_rotvec(degrees * axis, degrees=True).as_matrix()
        pose[:3, 3] += units * way
        views.append(view.posed(pose))
    return replace(scene, train=views)


def barf_noise(scene, seed=0):
    """A normal twist of deviation 0.15 for each training camera, on the world's side, as in BARF's code."""
    import torch

    from rayloom.fields.twists import exponential

    motions = exponential(torch.from_numpy(np.random.default_rng(seed).normal(0, 0.15, (len(scene.train), 6)))).numpy()
    pairs = zip(scene.train, motions, strict=True)
    return replace(scene, train=[view.posed(motion @ view.camera.world_from_camera) for view, motion in pairs])


def unposed(scene):
    train, test = ([view.posed(np.eye(4)) for view in views] for views in (scene.train, scene.test))
    return replace(scene, train=train, test=test, points=None)


POSES = {
    "true": ("true", lambda scene: scene),
    "off": ("off by 2° and 0.05", lambda scene: shaken(scene, 2, 0.05)),
    "barf": ("BARF's noise", barf_noise),
    "none": ("none", unposed),
}


def refinement(name, downscale, steps, poses, refine):
    """On one thread. Lego is scored on every third test view."""
    import rayloom

    truth, (title, spoil) = rayloom.load_scene(data(name), downscale=downscale, hold_out=8), POSES[poses]
    truth = replace(truth, test=truth.test[:: 3 if name == "lego" else 1])
    folder, moments = scratch(f"refine-{name}-{poses}-{refine}"), [time.process_time()]
    options = {"steps": steps, "refine_poses": refine, "threads": 1}
    run = rayloom.train(spoil(truth), folder, on_step=lambda _: moments.append(time.process_time()), **options)
    scores = rayloom.evaluate(run, truth, lpips=False, threads=1)
    line = {
        "scene": name,
        "poses": title,
        "refined": "yes" if refine else "no",
        "CPU (s)": round(moments[-1] - moments[0]),
    }
    line["PSNR (dB)"] = round(scores.psnr, 2)
    if errors := scores.pose_errors:
        line["with test poses as given"] = round(
            rayloom.evaluate(run, truth, lpips=False, threads=1, refine_poses=False).psnr, 2
        )
        line |= {"mean error (°)": round(errors.degrees, 3), "worst (°)": round(errors.worst_degrees, 2)}
        line["distance"] = round(errors.distance, 4)
    return [line]


for name, downscale, steps, cases in [
    ("lego", 1, 3000, [("true", False), ("off", True), ("barf", True)]),
    ("fern", 2, 2000, [("true", False), ("none", True)]),
]:
    for poses, refine in cases:
        measure = partial(refinement, name, downscale, steps, poses, refine)
        row(f"refine-hash-{name}-{poses}{'-refined' * refine}", needs=[name])(measure)


@row("refine-speed", needs=["lego"])
def speed():
    """Spells of one run take turns with and without its poses, so that both meet the same field and machine."""
    import rayloom

    steps, spell, times, aside, last = 1000, 20, {True: [], False: []}, [None], [0.0]

    def switch(run):
        if (done := run.record.tally.steps) % spell == 0 and done >= steps * 0.4:
            if last[0]:
                times[run.method.poses is not None].append((time.perf_counter() - last[0]) / spell)
            run.method.poses, aside[0] = aside[0], run.method.poses
            last[0] = time.perf_counter()

    sixty_seconds = {"batch": 2**15, "samples": 379, "finest": 855, "table_bits": 18}
    options = {"refine_poses": True, "rough_poses": "given", "on_step": switch, **sixty_seconds}
    rayloom.train(data("lego"), scratch("refine-speed"), steps=steps, **options)
    refining, plain = (1000 * statistics.median(times[flag]) for flag in (True, False))
    share = round(100 * (refining / plain - 1))
    return [{"a step (ms)": round(plain, 1), "with `--refine-poses` (ms)": round(refining, 1), "longer by (%)": share}]
