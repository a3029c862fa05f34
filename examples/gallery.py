"""Draw the README's picture: Gaussians beside a test view of their scene.

python examples/gallery.py docs/pictures/gallery.jpg [SCENE]

Without a scene it takes the built-in one. A run of Gaussians may stand for the scene, which spares the training.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import laplace, uniform_filter

import rayloom
from rayloom.training.metrics import ground_truth

SIDE, TOP, GAP, SECONDS = 480, 36, 8, 30
DETAIL = 1 / 5  # Of the picture's width.


def gaussians_and_scene(source, work):
    if source and Path(source, "run.json").exists():
        run = rayloom.load(source)
        return run, rayloom.load_scene(run.capture.scene, hold_out=8)
    scene = rayloom.load_scene(source, hold_out=8) if source else rayloom.demo_scene(400)
    return rayloom.train(scene, work, method="splats", seconds=SECONDS), scene


def breadth(view):
    """How many columns show the subject, and none if the frame cuts it off."""
    alpha = view.pixels()[..., 3] > 0
    return alpha.any(0).sum() * (not alpha[[0, -1]].any())


def finest_patch(photo):
    side = round(DETAIL * photo.shape[1])
    texture = uniform_filter(abs(laplace(photo.mean(2))), side, mode="constant")
    y, x = np.unravel_index(texture.argmax(), texture.shape)
    return x - side // 2, y - side // 2, x + side // 2, y + side // 2


def main(out, source=None):
    with TemporaryDirectory() as work:
        run, scene = gaussians_and_scene(source, work)
        view = max(scene.test, key=breadth)
        photo, made = ground_truth(view.pixels()), rayloom.render_view(run, view.camera).rgb
    height, small = round(SIDE * len(photo) / photo.shape[1]), (SIDE - TOP) // 2
    sheet = Image.new("RGB", (2 * SIDE + small + GAP, TOP + max(height, SIDE)), "white")

    def paste(picture, title, x, y, size):
        sheet.paste(picture.resize(size, Image.Resampling.LANCZOS), (x, y + TOP))
        ImageDraw.Draw(sheet).text((x + size[0] / 2, y + TOP / 2), title, "#333333", anchor="mm", font_size=19)

    for index, (title, pixels) in enumerate({"a test view": photo, "Gaussians": made}.items()):
        picture = Image.fromarray(pixels)
        paste(picture, title, index * SIDE, 0, (SIDE, height))
        paste(picture.crop(finest_patch(photo)), f"{title}, enlarged", 2 * SIDE, index * (small + TOP), (small, small))
    sheet.save(out, quality=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
