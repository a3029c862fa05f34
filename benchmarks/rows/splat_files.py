"""Splat files, in other people's renderers."""

import statistics

import numpy as np

from benchmarks.browser import centred, chromium
from benchmarks.harness import row, scratch, trained

RENDERERS = {"PlayCanvas": ("playcanvas.html", "ply spz sog glb"), "three.js": ("three_splats.html", "spz glb")}


@row("splat-files", needs=["bonsai"])
def splat_files():
    from benchmarks.outside import open_renderer, picture
    from rayloom import export, load, render_view
    from rayloom.geometry.space import similarity
    from rayloom.meshing.formats.glb import gltf_from_world
    from rayloom.training.metrics import psnr

    model, folder, table = load(trained("bonsai", 30, "splats")), scratch("splat-files"), {}
    cameras = [centred(camera.downscaled(model.record.shrink)) for camera in list(model.capture.test.values())[::13]]
    options = {"near": float(model.method.near) / model.space.scale, "background": model.space.background}
    for suffix in ("ply", "spz", "sog", "glb"):
        file = export(model, folder / f"a.{suffix}")
        table[suffix] = {"file": f"`.{suffix}`", "Gaussians": file.gaussians, "MB": round(file.megabytes, 1)}
    with chromium() as browser:
        for name, (html, suffixes) in RENDERERS.items():
            page = open_renderer(browser, html, folder)
            for suffix in suffixes.split():
                page.evaluate("name => show(name)", f"a.{suffix}")
                about = np.diag([-1, 1, -1] if suffix in ("ply", "sog") else [1, 1, 1])  # PlayCanvas turns them so.
                theirs = similarity(1, 0, about @ gltf_from_world(model.space.up))
                scores = [psnr(picture(page, c.moved(theirs), **options), render_view(model, c).rgb) for c in cameras]
                table[suffix][f"{name} (dB)"] = round(statistics.fmean(scores), 1)
            page.close()
    return list(table.values())
