"""Draw the pictures of docs/methods.md from the built-in scene: python examples/figures.py FOLDER"""

import io
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

import rayloom
from rayloom.rendering.frames import camera_rays
from rayloom.rendering.samplers import between, resampled, stratified
from rayloom.training.metrics import ground_truth

BLUE, RED, GREY = "#27407a", "#c8432b", "#999999"
SIZE, STEPS, SHOWN_STEPS = 160, 600, (15, 60, 150, 600)


def save(figure, path):
    content = io.BytesIO()
    figure.savefig(content, dpi=100)
    Image.open(content).convert("RGB").quantize(255, Image.Quantize.MEDIANCUT).save(path, optimize=True)


def draw_training(pictures, photo):
    figure = Figure((8.5, 1.95), layout="constrained")
    panels = {f"step {step}": picture for step, picture in pictures.items()} | {"a photo it never saw": photo}
    for axes, (title, picture) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(picture)
        axes.set_title(title, fontsize=10)
        axes.axis("off")
    return figure


def draw_ray(method, rays, picture):
    """The ray whose light is most evenly shared between two depths shows the most."""
    _, samples, weights, density, _ = method.trace(rays)
    ray = int(torch.zeros(SIZE**2).index_add(0, samples.ray_indices, weights * spread(samples, weights)).argmax())
    own = samples.ray_indices == ray
    distances, weights = samples.distances[own] / method.space.scale, weights[own]

    figure = Figure((8.5, 3), layout="constrained")
    axes = figure.subplot_mosaic("pa;pb;pc", width_ratios=(1, 1.9))
    axes["p"].imshow(picture)
    axes["p"].plot(ray % SIZE, ray // SIZE, "o", color=RED, markersize=10, fillstyle="none", markeredgewidth=2)
    axes["p"].axis("off")
    axes["a"].vlines(distances, 0, density[own] * method.space.scale, BLUE)
    axes["b"].step([distances[0] - 0.1, *distances], [1, *(1 - weights.cumsum(0))], BLUE, where="post")
    axes["c"].vlines(distances, 0, weights, RED)
    for key, label in zip("abc", ("density", "transmittance", "weight"), strict=True):
        axes[key].set(ylabel=label, xlim=(distances[0] - 0.1, distances[-1] + 0.1), ylim=(0, None))
        axes[key].tick_params(labelbottom=key == "c")
        axes[key].spines[["top", "right"]].set_visible(False)
    axes["c"].set_xlabel("distance along the ray")
    return figure


def spread(samples, weights):
    mean = torch.zeros(SIZE**2).index_add(0, samples.ray_indices, weights * samples.t)
    return (samples.t - mean[samples.ray_indices]).abs().clamp(max=0.1)


def draw_samplers(method):
    """A fan of rays in one upright slice of the scene."""
    width, depth, height = method.space.extent
    eye, angles = torch.tensor([width / 2, -0.45, height + 0.2]), torch.linspace(-0.85, -0.25, 9)
    fan = torch.stack([0 * angles, angles.cos(), angles.sin()], 1)
    rays = rayloom.Rays(eye.expand_as(fan), fan, torch.full_like(angles, 0.5))
    course, places = between(rays, 0.4, 1.8), stratified(len(fan), 32, None)
    coarse = course.samples(places)
    occupied = method.occupancy.gaps == 0
    inside, density = method.occupancy.holds(coarse.points), torch.zeros(len(coarse.points))
    density[inside] = method.density(coarse.points[inside])
    weights = method.composite(rays, coarse, density, torch.zeros(len(density), 7)).weights
    fine = course.samples(resampled(places, weights.view_as(places), 32, None))
    panels = {"coarse (grey), then fine": (coarse.points, fine.points)}
    panels["skipping and termination"] = (coarse.points[:0], method.trace(rays).samples.points)
    figure = Figure((8.5, 3.1), layout="constrained")
    for axes, (title, (first, second)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        section, sides = occupied[int(eye[0] * method.occupancy.resolution)], np.array(occupied.shape[1:])
        right, top = sides / method.occupancy.resolution
        axes.imshow(section.T, cmap="Blues", vmax=3, origin="lower", extent=(0, right, 0, top))
        for end in eye + 1.8 * fan:
            axes.plot([eye[1], end[1]], [eye[2], end[2]], color=GREY, linewidth=0.4)
        axes.scatter(*first[:, 1:].T, 6, GREY)
        axes.scatter(*second[:, 1:].T, 6, RED, zorder=3)
        axes.set(xlim=(-0.5, depth + 0.35), ylim=(-0.15, height + 0.25))
        axes.set_title(title, fontsize=10)
        axes.axis("off")
    return figure


def main(folder):
    scene, pictures = rayloom.demo_scene(SIZE, train_views=40, test_views=1), {}
    view = scene.test[0]

    def look(run):
        if run.record.tally.steps in SHOWN_STEPS:
            pictures[run.record.tally.steps] = rayloom.render_view(run, view.camera).rgb

    with TemporaryDirectory() as work:
        method = rayloom.train(scene, work, steps=STEPS, on_step=look).method.requires_grad_(False)
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        rays = camera_rays(view.camera, method.space.field_from_world)
        save(draw_ray(method, rays, pictures[STEPS]), folder / "ray.png")
        save(draw_samplers(method), folder / "samplers.png")
    save(draw_training(pictures, ground_truth(view.pixels())), folder / "training.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
