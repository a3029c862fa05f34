"""KiloNeRF: its frames against the dense classic NeRF's, and real scenes. Its row for lego is in the ladder."""

import statistics
import time
from functools import partial

from benchmarks.harness import WORK, data, rayloom, row, scratch, trained
from benchmarks.rows.nerf import WEIGHTS, importing, pixel_sample, render_sample


@row("kilonerf-speed", needs=["lego", WEIGHTS])
def speed():
    """A dense frame would take minutes, so a sample of its rays stands for it. KiloNeRF renders all test views."""
    import rayloom as api
    from rayloom.fields.mlp import dtype_of

    if not ((imported := WORK / "nerf-imported") / "run.json").exists():
        importing()
    if not ((baked := WORK / "ladder-kilonerf") / "student.json").exists():
        rayloom("bake", trained("lego"), "--out", baked, "--to", "kilonerf")
    nerf, kilonerf = api.load(imported, skip=False, terminate=False), api.load(baked)
    rays, truth = pixel_sample(api.load_scene(data("lego")).test[::3], nerf.capture.test, nerf.space, 2500)
    render_sample(nerf.method, rays.pick(slice(512)), truth[:1, :512])  # Load the kernels.
    dense = render_sample(nerf.method, rays, truth)[1] * 800**2 / len(rays.origins)
    cameras, frames = list(kilonerf.capture.test.values()), []
    for camera in [cameras[0], *cameras]:
        began = time.perf_counter()
        api.render_view(kilonerf, camera)
        frames.append(time.perf_counter() - began)
    frame = statistics.fmean(frames[1:])
    return [
        {
            "dense NeRF (s)": round(dense),
            "its precision": str(dtype_of(nerf.method.settings.precision)).removeprefix("torch."),
            "KiloNeRF (ms)": round(1000 * frame),
            "slowest view (ms)": round(1000 * max(frames[1:])),
            "networks": kilonerf.record.facts["networks"],
            "times as fast": round(dense / frame),
            "published": 2548,
        }
    ]


def real_scene(scene, steps=1000):
    teacher, folder, one = trained(scene), scratch(f"kilonerf-{scene}"), ("--threads", 1)
    baking = rayloom("bake", teacher, "--out", folder, "--to", "kilonerf", "--steps", steps, *one)
    before, after = (rayloom("eval", model, "--no-lpips", *one).result["psnr"] for model in (teacher, folder))
    return [
        {
            "scene": scene,
            "steps": steps,
            "networks": baking.result["networks"],
            "teacher (dB)": round(before, 2),
            "KiloNeRF (dB)": round(after, 2),
            "size (MB)": round(baking.result["megabytes"]),
            "baking (GB)": round(baking.gigabytes, 1),
        }
    ]


for name in ("fern", "bonsai"):
    row(f"kilonerf-scene-{name}", needs=[name])(partial(real_scene, name))
