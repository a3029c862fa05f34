"""Meshes, videos and edited models."""

import statistics
from functools import partial

import numpy as np
from PIL import Image

from benchmarks.browser import chromium
from benchmarks.harness import HERE, data, rayloom, row, scratch, timed, trained


def drawn_by_three(glb, cameras):
    """Pictures of a mesh.glb from a scene with +z up."""
    from benchmarks.outside import Y_UP, open_renderer, picture

    with chromium() as browser:
        page = open_renderer(browser, "three.html", glb.parent)
        return [picture(page, camera.moved(Y_UP)) for camera in cameras]


def mesh_of(scene, judged):
    from rayloom import load_scene
    from rayloom.training.metrics import ground_truth, psnr

    glb = scratch(f"{scene}-mesh") / "mesh.glb"
    meshing = rayloom("mesh", trained(scene, 30, "splats"), "--out", glb)
    result = {
        "scene": scene,
        "time (s)": round(meshing.seconds, 1),
        "memory (GB)": round(meshing.gigabytes, 2),
        "faces": meshing.result["faces"],
        "GLB (MB)": round(meshing.result["megabytes"], 1),
        "validator's errors": timed("node", HERE / "validate_glb.js", glb).result["issues"]["numErrors"],
    }
    if judged:
        views = load_scene(data(scene)).test[::5]
        pictures = drawn_by_three(glb, [view.camera for view in views])
        scores = [psnr(picture, ground_truth(view.pixels())) for picture, view in zip(pictures, views, strict=True)]
        result["PSNR in three.js (dB)"] = round(statistics.fmean(scores), 2)
        Image.fromarray(pictures[0]).save(glb.with_suffix(".png"))
    return [result]


for name, scene in {"mesh-lego": "lego", "meshes-mic": "mic", "meshes-bonsai": "bonsai"}.items():
    row(name, needs=[scene])(partial(mesh_of, scene, judged=scene != "bonsai"))


@row("accuracy-of-shape")
def accuracy():
    """A ray-traced sphere of radius 2 at (10, -5, 3), photographed from all round."""
    from scipy.spatial import KDTree

    import rayloom
    from rayloom.geometry.cameras import look_at, unit
    from rayloom.scenes.raytracer import Material, Sphere, trace, z_depth

    rng, centre, radius = np.random.default_rng(0), np.array([10.0, -5, 3]), 2
    paint = Material(lambda points: 0.5 + 0.4 * np.sin(5 * points[[1, 2, 0]]) * np.cos(4 * points[[2, 0, 1]]))
    shapes, ways = [Sphere(tuple(centre), radius, paint)], unit(rng.normal(size=(5000, 3)))
    cameras = [rayloom.Camera.centred(look_at(centre + 8 * way, centre), 160, 120, 0.8) for way in ways[:48]]
    scene = rayloom.Scene.from_arrays([trace(camera, shapes) for camera in cameras[:40]], cameras[:40])
    run = rayloom.train(scene, scratch("sphere"), steps=1000)
    points = rayloom.mesh(run, run.folder / "sphere.ply").scattered(1_000_000).positions
    errors = [
        abs(rayloom.render_view(run, camera).depth / (truth := z_depth(camera, shapes)) - 1)[np.isfinite(truth)]
        for camera in cameras[40:]
    ]
    distances = abs(np.linalg.norm(points - centre, axis=1) - radius), KDTree(points).query(centre + radius * ways)[0]
    outward, inward = (round(100 * part.mean() / (2 * radius * 3**0.5), 2) for part in distances)
    return [
        {
            "mesh to sphere (% of its box's diagonal)": outward,
            "sphere to mesh (%)": inward,
            "depth error in new views (%)": round(100 * float(np.concatenate(errors).mean()), 2),
        }
    ]


@row("video", needs=["lego"])
def video():
    table = []
    for frames in (100, 1000):
        out = scratch("video") / "orbit.mp4"
        filming = rayloom("render", trained("lego"), "--out", out, "--frames", frames, "--size", "320x180")
        figures = {"time (s)": round(filming.seconds, 1), "memory (GB)": round(filming.gigabytes, 3)}
        table.append({"frames of lego at 320x180": frames} | figures)
    return table


@row("combined-bake", needs=["lego", "mic"])
def combined_bake():
    """Each is baked alone and beside the other, on its renders. Cropping the pair's bake gives one of them back."""
    import rayloom

    runs, gap = {scene: rayloom.load(trained(scene)) for scene in ("lego", "mic")}, 2.4
    work = scratch("combined")
    mic = rayloom.edit(runs["mic"], work / "mic-moved", move=(gap, 0, 0))
    pair = rayloom.bake(rayloom.edit([runs["lego"], mic], work / "pair"), work / "pair-baked", max_mb=80)
    halves = {"lego": ((-9, -9, -9, 0.9, 9, 9), 0), "mic": ((0.9, -9, -9, 9, 9, 9), -gap)}
    table = []
    for scene, (box, back) in halves.items():
        models = {
            "run (dB)": runs[scene],
            "baked alone (dB)": rayloom.bake(
                rayloom.edit(runs[scene], work / scene), work / f"{scene}-baked", seconds=10
            ),
            "baked with the other (dB)": rayloom.edit(pair, work / f"{scene}-half", crop=box, move=(back, 0, 0)),
        }
        views = rayloom.load_scene(data(scene)).test[::3]
        table.append({"scene": scene} | {name: mean_psnr(model, views) for name, model in models.items()})
    return table


def mean_psnr(model, views):
    from rayloom import render_view
    from rayloom.training.metrics import ground_truth, psnr

    return round(statistics.fmean(psnr(render_view(model, v.camera).rgb, ground_truth(v.pixels())) for v in views), 2)
