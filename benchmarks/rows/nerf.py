"""The classic method: the published weights with and without skipping, training from scratch, and a step's speed."""

import itertools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks.harness import data, rayloom, row, scratch

WEIGHTS = "nerf_lego_weights"


def pixel_sample(views, cameras, space, each):
    """Rays through so many random pixels of each view, and their true colours (views, each, 3)."""
    import numpy as np
    import torch

    from rayloom.rendering.frames import camera_rays
    from rayloom.rendering.rays import Rays
    from rayloom.training.metrics import ground_truth

    rng, rays, truth = np.random.default_rng(0), [], []
    for view in views:
        chosen = rng.choice(view.camera.width * view.camera.height, each, replace=False)
        rays.append(camera_rays(cameras[view.name], space.field_from_world).pick(torch.from_numpy(chosen))[:3])
        truth.append(ground_truth(view.pixels()).reshape(-1, 3)[chosen] / 255)
    return Rays(*map(torch.cat, zip(*rays, strict=True))), torch.from_numpy(np.stack(truth))


def render_sample(method, rays, truth):
    """The mean of the views' PSNRs, and the seconds that all threads took."""
    import torch

    from rayloom.base.threads import thread_count
    from rayloom.rendering.parallel import infer_in_parallel

    shares = [slice(thread, None, thread_count()) for thread in range(thread_count())]
    colours, began = torch.empty(len(rays.origins), 3), time.perf_counter()

    def render(share):
        colours[share] = method.render_rays(rays.pick(share)).over(torch.ones(3))

    infer_in_parallel(render, shares)
    seconds = time.perf_counter() - began
    return float(-10 * (colours.view_as(truth) - truth).square().mean((1, 2)).log10().mean()), seconds


def reference_errors(method):
    import torch

    reference, density, colour = json.loads((data(WEIGHTS) / "reference_samples.json").read_bytes()), 0, 0
    for ray, name in itertools.product(reference["examples"], ("coarse", "fine")):
        points = torch.tensor(ray["ray_o"]) + torch.tensor(reference["z_vals"])[:, None] * torch.tensor(ray["ray_d"])
        network = getattr(method, name).requires_grad_(False)
        network.precision = "float32"
        raw = network(points, torch.tensor(ray["viewdir_unit"]).expand_as(points))
        density = max(density, float((raw[:, 0].relu() - torch.tensor(ray[f"{name}_sigma"])).abs().max()))
        colour = max(colour, float((raw[:, 1:].sigmoid() - torch.tensor(ray[f"{name}_rgb"])).abs().max()))
    return density, colour


@row("nerf-import", needs=["lego", WEIGHTS])
def importing():
    import rayloom as api

    folder = scratch("nerf-imported")
    seconds = rayloom("import", data(WEIGHTS), "--scene", data("lego"), "--out", folder).seconds
    density, colour = reference_errors(api.load(folder).method)
    return [
        {
            "importing (s)": round(seconds, 1),
            "largest error in density": f"{density:.0e}",
            "largest error in colour": f"{colour:.0e}",
        }
    ]


@row("nerf-switches", needs=["lego", WEIGHTS])
def switches():
    import rayloom as api
    from benchmarks.harness import WORK
    from rayloom.fields.mlp import dtype_of
    from rayloom.training.metrics import ground_truth, psnr

    if not (WORK / "nerf-imported" / "run.json").exists():
        importing()
    run = api.load(WORK / "nerf-imported")
    views = api.load_scene(data("lego")).test[::3]
    rays, truth = pixel_sample(views, run.capture.test, run.space, 4500)
    table, dense = [], None
    for name, skip, terminate, repeats in [
        ("dense: 64 + 128 from near to far", False, False, 1),
        ("termination", False, True, 1),
        ("skipping", True, False, 1),
        ("both", True, True, 5),
    ]:
        method, asked = api.load(run.folder, skip=skip, terminate=terminate).method, []
        render_sample(method, rays.pick(slice(512)), truth[:1, :512])  # Load the kernels.
        for network in (method.coarse, method.fine):
            network.register_forward_hook(lambda _, __, output, asked=asked: asked.append(len(output)))
        scores, times = zip(*(render_sample(method, rays, truth) for _ in range(repeats)), strict=True)
        seconds = statistics.median(times) / len(rays.origins)
        dense = dense or seconds
        table.append(
            {
                "rendering": name,
                "precision": str(dtype_of(method.settings.precision)).removeprefix("torch."),
                "PSNR (dB)": round(scores[0], 2),
                "queries a ray": round(sum(asked) / repeats / len(rays.origins), 2),
                "800x800 (s)": round(seconds * 800**2, 1),
                "times as fast": round(dense / seconds, 1),
            }
        )
    began = time.perf_counter()
    pictures = [api.render_view(run, run.capture.test[view.name]).rgb for view in views]
    frame = (time.perf_counter() - began) / len(views)
    score = statistics.fmean(psnr(a, ground_truth(b.pixels())) for a, b in zip(pictures, views, strict=True))
    whole = {
        "PSNR (dB)": round(score, 2),
        "800x800 (s)": round(frame, 1),
        "times as fast": round(dense * 800**2 / frame, 1),
    }
    return [*table, {"rendering": "both, on the whole frames", "precision": table[-1]["precision"], **whole}]


def train_and_score(scene, name, *flags):
    folder = scratch(f"nerf-{name}")
    counters = rayloom("train", data(scene), "--out", folder, "--method", "nerf", *flags).result
    threads = flags[flags.index("--threads") :][:2] if "--threads" in flags else ()
    return counters, rayloom("eval", folder, "--no-lpips", *threads).result


@row("nerf-lego", needs=["lego"])
def from_scratch():
    counters, scores = train_and_score("lego", "lego", "--downscale", 4, "--seconds", 600)
    return [
        {
            "scene": "lego at 200x200",
            "training (s)": 600,
            "steps": counters["steps"],
            "PSNR (dB)": round(scores["psnr"], 2),
            "SSIM": round(scores["ssim"], 3),
            "frame (s)": round(scores["frame_seconds"], 2),
        }
    ]


@row("nerf-seeds", needs=["mic"])
def seeds():
    import numpy as np

    import rayloom as api
    from rayloom.training.metrics import ground_truth, psnr

    def score(seed):
        flags = "--downscale", 4, "--seconds", 60, "--seed", seed, "--threads", 1
        return round(train_and_score("mic", f"mic-{seed}", *flags)[1]["psnr"], 1)

    photos = [ground_truth(view.pixels()) for view in api.load_scene(data("mic"), downscale=4).test]
    blank = statistics.fmean(psnr(np.full_like(photo, 255), photo) for photo in photos)
    with ThreadPoolExecutor(2) as pool:
        scores = {f"seed {seed}": decibels for seed, decibels in enumerate(pool.map(score, range(5)))}
    return [{"mic at 200x200, PSNR (dB)": "60 s on one thread", "blank": round(blank, 1), **scores}]


@row("nerf-ablation", needs=["lego"])
def ablation():
    import rayloom as api

    scene, table = api.load_scene(data("lego"), downscale=8), []
    small = {"width": 64, "batch": 2**13, "coarse_samples": 8, "fine_samples": 16, "skip": False, "cutoff": 0}
    for change in (None, "encoding", "view_dependence", "hierarchical"):
        settings = small | ({change: False} if change else {})
        run = api.train(scene, scratch("nerf-ablation"), method="nerf", steps=1500, threads=1, **settings)
        scores = api.evaluate(run, replace(scene, test=scene.test[::2]), lpips=False, threads=1)
        name = f"`--no-{change.replace('_', '-')}`" if change else "complete"
        table.append({"model": name, "PSNR (dB)": round(scores.psnr, 2), "SSIM": round(scores.ssim, 3)})
    return table


def plain_step():
    """The paper's step as it is usually written: float32, whole-batch tensors and `torch.optim.Adam`."""
    import torch
    from torch import nn

    def encoded(values, octaves):
        return torch.cat([values, *(f(values * 2**k) for k in range(octaves) for f in (torch.sin, torch.cos))], -1)

    def render(layers, origins, directions, depths):
        *trunk, to_density, bottleneck, shader, to_colour = layers
        points = origins[:, None] + depths[..., None] * directions[:, None]
        values = inputs = encoded(points, 10)
        for index, layer in enumerate(trunk):
            values = layer(torch.cat([inputs, values], -1) if index == 5 else values).relu()
        views = encoded(directions, 4)[:, None].expand(-1, depths.shape[1], -1)
        colours = to_colour(shader(torch.cat([bottleneck(values), views], -1)).relu()).sigmoid()
        thickness = to_density(values)[..., 0].relu() * depths.diff(append=torch.full((len(depths), 1), 6.0))
        weights = (thickness - thickness.cumsum(1)).exp() * (1 - (-thickness).exp())
        return (weights[..., None] * colours).sum(1) + 1 - weights.sum(1, keepdim=True), weights.detach()

    def step(origins, directions, targets):
        depths = 2 + 4 * (torch.arange(64) + torch.rand(len(origins), 64)) / 64
        first, weights = render(coarse, origins, directions, depths)
        bins = torch.multinomial(weights + 1e-5, 128, replacement=True)
        depths = torch.cat([depths, 2 + 4 * (bins + torch.rand(bins.shape)) / 64], 1).sort().values
        second, _ = render(fine, origins, directions, depths)
        ((first - targets).square().mean() + (second - targets).square().mean()).backward()
        optimiser.step()
        optimiser.zero_grad()

    sizes = [
        (63, 256),
        *((319 if i == 5 else 256, 256) for i in range(1, 8)),
        (256, 1),
        (256, 256),
        (283, 128),
        (128, 3),
    ]
    coarse, fine = (nn.ModuleList(nn.Linear(*size) for size in sizes) for _ in range(2))
    optimiser = torch.optim.Adam([*coarse.parameters(), *fine.parameters()], 5e-4)
    return step


@row("nerf-step", needs=["lego"])
def step_speed():
    import rayloom as api
    from rayloom.geometry.space import Space

    scene = api.load_scene(data("lego"), downscale=8)
    tallies = []
    api.train(
        scene,
        scratch("nerf-step"),
        method="nerf",
        preset="paper",
        near=2,  # So that every ray has all of its samples, as in the plain version.
        far=6,
        steps=8,
        on_step=lambda run: tallies.append(run.record.tally.model_copy()) or setattr(run.method, "preview_size", 8),
    )
    before, after = tallies[4], tallies[-1]  # The first steps are smaller.
    assert (after.rays - before.rays, after.samples - before.samples) == (3 * 1024, 3 * 1024 * 256)
    ours = 3 * 1024 / (after.seconds - before.seconds)
    world = Space.around((0, 0, 0), (1, 1, 1), pixel_size=1)
    rays, truth = pixel_sample(scene.train[:1], {view.name: view.camera for view in scene.train}, world, 1024)
    step, times = plain_step(), []
    for _ in range(2):
        began = time.perf_counter()
        step(rays.origins, rays.directions, truth[0].float())
        times.append(time.perf_counter() - began)
    plain = 1024 / min(times)
    return [
        {"step": "plain PyTorch, float32", "rays/s": round(plain), "times as fast": 1.0},
        {"step": "`--preset paper`", "rays/s": round(ours), "times as fast": round(ours / plain, 1)},
    ]
