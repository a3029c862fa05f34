"""How loading, memory and the step grow with the number of views."""

import io
import json
import math

import numpy as np
from PIL import Image

from benchmarks.harness import rayloom, row, scratch

DISTINCT, WIDTH, HEIGHT, STEPS = 30, 320, 240, 300


def room_photos():
    """The loom before a sky of soft colours, as JPEG bytes and poses."""
    from rayloom import demo_scene
    from rayloom.geometry.cameras import swap_opengl_axes
    from rayloom.rendering.frames import camera_rays

    for view in demo_scene(WIDTH, DISTINCT, 0).train:
        rays = camera_rays(view.camera, np.eye(4)).directions.numpy().reshape(WIDTH, WIDTH, 3)
        rgba = view.pixels() / 255
        rgb = rgba[..., :3] * rgba[..., 3:] + (0.5 + 0.3 * np.sin(9 * rays)) * (1 - rgba[..., 3:])
        content, top = io.BytesIO(), (WIDTH - HEIGHT) // 2
        Image.fromarray(np.uint8(255 * rgb[top : top + HEIGHT])).save(content, "JPEG", quality=92)
        yield content.getvalue(), swap_opengl_axes(view.camera.world_from_camera).tolist(), view.camera.fx


def write_scene(photos, count):
    """The photos repeat, so that the field, and with it the work in a step, is the same for every count."""
    folder, frames = scratch("views"), []
    folder.mkdir()
    for index in range(count):
        content, pose, focal = photos[index % DISTINCT]
        (folder / f"{index}.jpg").write_bytes(content)
        frames.append({"file_path": f"{index}.jpg", "transform_matrix": pose})
    angle = 2 * math.atan(WIDTH / 2 / focal)
    (folder / "transforms.json").write_text(json.dumps({"camera_angle_x": angle, "frames": frames}))
    return folder


@row("views", quick=True)
def views():
    photos, table = list(room_photos()), []
    for count in (30, 30, 300, 3000):  # The first compiles whatever is missing, and is left out.
        training = rayloom("train", write_scene(photos, count), "--out", scratch("views-run"), "--steps", STEPS)
        seconds = training.result["seconds"]
        table.append(
            {
                "views": count,
                "starting, loading and saving (s)": round(training.seconds - seconds, 1),
                "step (ms)": round(1000 * seconds / STEPS, 1),
                "memory (GB)": round(training.gigabytes, 2),
            }
        )
    return table[1:]
