"""Pages of Gaussians: how large they are, and what they lose."""

import statistics
from functools import partial

from benchmarks.browser import centred, chromium, page_picture
from benchmarks.harness import rayloom, row, scores_of, scratch, trained


def splat_page(scene, seconds, sizes):
    from rayloom import load, render_view
    from rayloom.training.metrics import psnr

    run, table = trained(scene, seconds, "splats"), []
    before = scores_of(run)["psnr"]
    for size in sizes:
        folder, flags = scratch(f"{scene}-page-{size}"), ["--max-mb", size] if size else []
        facts, model = rayloom("bake", run, "--out", folder, *flags).result, load(folder)
        cameras = [centred(camera) for camera in list(model.capture.test.values())[::13]]
        with chromium() as browser:
            tab = browser.new_page(viewport={"width": 64, "height": 64})
            tab.goto((folder / "index.html").as_uri())
            agreement = statistics.fmean(psnr(page_picture(tab, model, c), render_view(model, c).rgb) for c in cameras)
        table.append(
            {
                "scene": f"{scene}, trained for {seconds} s",
                "`--max-mb`": size or "",
                "Gaussians": facts["gaussians"],
                "page (MB)": round(facts["page_megabytes"], 2),
                "run (dB)": round(before, 2),
                "baked (dB)": round(scores_of(folder)["psnr"], 2),
                "Chromium against the CPU's picture (dB)": round(agreement, 1),
            }
        )
    return table


row("splat-page-bonsai", needs=["bonsai"])(partial(splat_page, "bonsai", 30, [None, 1]))
row("splat-page-lego", needs=["lego"])(partial(splat_page, "lego", 30, [None, 2]))
