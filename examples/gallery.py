"""Draw the README's picture, with a row for the built-in scene and one for each further scene that has test views.

python examples/gallery.py docs/pictures/gallery.jpg [SCENE...]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageDraw

import rayloom
from rayloom.meshing.surface import Surface
from rayloom.meshing.texture import draw
from rayloom.training.metrics import ground_truth

SIDE, TOP, STEPS = 300, 34, 3000
TITLES = ("a photo it never saw", "the new view", "depth", "the mesh, without its texture")


def clay(mesh, camera):
    """Lit from over the camera's left shoulder."""
    pixel = np.linalg.norm(mesh.vertices.mean(0) - camera.position) / camera.fx  # The rasteriser clips at a depth of 1.
    in_pixels = np.diag([1 / pixel] * 3 + [1])
    raster = draw(Surface(mesh.vertices / pixel, mesh.faces), camera.moved(in_pixels))
    light = camera.world_from_camera[:3, :3] @ (-0.4, -0.5, -0.77)
    shades = 0.25 + 0.7 * (mesh.normals[mesh.faces].mean(1) @ light).clip(0)
    return np.where(raster.faces[..., None] >= 0, shades[raster.faces, None] * (225, 215, 200), 255).astype(np.uint8)


def pictures_of(scene, work):
    run, view = rayloom.train(scene, work / "run", steps=STEPS), scene.test[0]
    files = rayloom.render(run, work / "view", cameras={"view": view.camera}, outputs=["rgb", "depth", "alpha"])
    rgb, depth, alpha = (np.asarray(Image.open(path)) for path in files if path.suffix == ".png")
    mesh, large = rayloom.mesh(run, work / "mesh.glb"), view.camera.resized(4 * SIDE, 4 * SIDE)
    return ground_truth(view.pixels()), rgb, depth + (255 - alpha[..., None]), clay(mesh, large)


def main(out, *folders):
    scenes = [rayloom.demo_scene(400, test_views=1), *map(rayloom.load_scene, folders)]
    sheet = Image.new("RGB", (SIDE * len(TITLES), TOP + SIDE * len(scenes)), "white")
    for column, title in enumerate(TITLES):
        ImageDraw.Draw(sheet).text(((column + 0.5) * SIDE, TOP / 2), title, "#333333", anchor="mm", font_size=19)
    for row, scene in enumerate(scenes):
        with TemporaryDirectory() as work:
            for column, picture in enumerate(pictures_of(scene, Path(work))):
                small = Image.fromarray(picture).resize((SIDE, SIDE), Image.Resampling.LANCZOS)
                sheet.paste(small, (column * SIDE, TOP + row * SIDE))
    sheet.save(out, quality=88)


if __name__ == "__main__":
    main(*sys.argv[1:])
