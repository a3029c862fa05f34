"""Baking: what it loses, how large and how quick the result is, and what each of its parts gives."""

import statistics
import time
from functools import partial

from benchmarks.browser import centred, chromium, page_picture, texture_reads
from benchmarks.harness import WORK, data, rayloom, row, score_cells, scores_of, scratch, trained

SCENES = ["lego", "mic", "fern", "bonsai"]
SPARSITY = 2e-5


def score(folder):
    return scores_of(folder)["psnr"]


def bake(scene, form):
    """Of a run of 30 s. Timed in this process, by a clock that leaves out compiling."""
    from rayloom import bake
    from rayloom.base.jit import working_seconds

    method = "splats" if form == "splats" else "hash"
    run, folder = trained(scene, 30, method), scratch(f"{scene}-{form}")
    began = working_seconds()
    bake(run, folder, to=form)
    return [
        {
            "run": f"{scene}, `{method}`",
            "form": f"`{form}`",
            "baking (s)": round(working_seconds() - began),
            "page (MB)": round((folder / "index.html").stat().st_size / 1e6, 1),
            "PSNR against the run's (dB)": f"{score(folder) - score(run):+.2f}",
            "frame on the CPU (ms)": score_cells(folder)["frame (ms)"],
        }
    ]


for scene, form in [("bonsai", "splats"), ("lego", "splats"), ("lego", "snerg")]:
    row(f"bake-{scene}-{form}", needs=[scene])(partial(bake, scene, form))


def snerg(scene, codec):
    run, folder = trained(scene), scratch(f"{scene}-baked-{codec}")
    if not (WORK / "warm-up").exists():  # A first small bake compiles the kernels.
        rayloom("bake", run, "--out", WORK / "warm-up", "--max-mb", 0.2, "--seconds", 0.1)
    baking = rayloom("bake", run, "--out", folder, "--codec", codec)
    before, after, facts = score(run), score(folder), baking.result
    return [
        {
            "scene": scene,
            "codec": codec,
            "run (dB)": round(before, 2),
            "baked (dB)": round(after, 2),
            "pictures (MB)": round(facts["megabytes"], 1),
            "page (MB)": round(facts["page_megabytes"], 1),
            "textures (MB)": round(facts["texture_megabytes"]),
            "baking (s)": round(baking.seconds),
            "memory (GB)": round(baking.gigabytes, 1),
        }
    ]


for scene, codec in [("lego", "png"), ("lego", "jpeg"), ("lego", "h264"), *((scene, "png") for scene in SCENES[1:])]:
    row(f"snerg-{scene}-{codec}", needs=[scene])(partial(snerg, scene, codec))


@row("baked-frames", needs=SCENES)
def frames():
    """The median over the test views, for the folders that the rows `snerg-*-png` left."""
    from rayloom import load, render_view

    def milliseconds(model, cameras):
        times = []
        for camera in cameras:
            began = time.perf_counter()
            render_view(model, camera)
            times.append(time.perf_counter() - began)
        return 1000 * statistics.median(times)

    table = []
    for scene in SCENES:
        run, baked = load(trained(scene)), load(WORK / f"{scene}-baked-png")
        cameras = list(run.capture.test.values())[:25]
        slow, quick = milliseconds(run, cameras), milliseconds(baked, cameras)
        times = {"run (ms)": round(slow), "baked (ms)": round(quick), "baked frames/s": round(1000 / quick)}
        table.append({"scene": scene, "size": f"{cameras[0].width}x{cameras[0].height}"} | times)
    return table


@row("baking-ablation", needs=["lego"])
def ablation():
    """On short runs, one of which has the sparsity loss."""
    from rayloom import bake, info, train

    plain, sparse = (train(data("lego"), scratch(f"lego-{w}"), steps=1500, sparsity=w) for w in (0, SPARSITY))
    table = []
    for name, run, options in [
        ("every opaque voxel in view, untuned", plain, {"seconds": 0, "visibility": False}),
        ("+ visibility culling", plain, {"seconds": 0}),
        (f"+ `--sparsity {SPARSITY}` in training", sparse, {"seconds": 0}),
        ("+ 10 s of tuning", sparse, {"seconds": 10}),
    ]:
        folder = bake(run, scratch("ablation"), **options).folder
        facts, scores = info(folder), {"run (dB)": score(run.folder), "baked (dB)": score(folder)}
        sizes = {"blocks": facts["blocks"], "pictures (MB)": round(facts["megabytes"], 1)}
        table.append({"bake": name} | {key: round(value, 2) for key, value in scores.items()} | sizes)
    return table


@row("page", needs=SCENES)
def page():
    """Uses the folders that the rows `snerg-*` left. A frame rate is given only if the browser has a GPU."""
    from rayloom import load, render_view
    from rayloom.training.metrics import psnr

    table = []
    with chromium("--enable-gpu") as browser:
        for folder in sorted(WORK.glob("*-baked-*")):
            model, tab = load(folder), browser.new_page(viewport={"width": 64, "height": 64})
            camera = centred(next(iter(model.capture.test.values())).downscaled(4))
            tab.goto((folder / "index.html").as_uri(), timeout=0)
            loaded = tab.evaluate("rayloom.then(() => performance.now())")
            agreement = psnr(page_picture(tab, model, camera), render_view(model, camera).rgb)
            table.append(
                {
                    "bake": folder.name.replace("-baked-", ", "),
                    "loading (s)": round(loaded / 1000, 1),
                    "against the CPU's picture (dB)": round(agreement, 1),
                    "texture reads a pixel": round(texture_reads(tab, model, camera).mean(), 1),
                    "frames/s at 1280x720": tab.evaluate(_FRAME_RATE),
                }
            )
            tab.close()
    return table


_FRAME_RATE = """async () => {
    const [{ orbit, pixels }, gl] = [await rayloom, document.querySelector("canvas").getContext("webgl2")];
    const name = gl.getParameter(gl.getExtension("WEBGL_debug_renderer_info").UNMASKED_RENDERER_WEBGL);
    if (/SwiftShader|llvmpipe/.test(name)) return "no GPU";
    const began = performance.now();
    for (let frame = 0; frame < 60; frame++) pixels(orbit.camera(1280, 720), 1280, 720, false);
    return Math.round(60000 / (performance.now() - began));
}"""
