"""Reading pictures back from a baked page in a browser. The page's tests use this too."""

from base64 import b64decode

import numpy as np

_READ = """async ([camera, width, height, counting]) => {
    const bytes = (await rayloom).pixels(camera, width, height, counting);
    return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}"""


def _pixels(page, model, camera, counting):
    """`camera` must be a centred pinhole with square pixels."""
    axes = camera.moved(model.space.field_from_world).world_from_camera[:3].T.tolist()
    seen_from = dict(zip(["right", "down", "forward", "position"], axes, strict=True)) | {"focal": camera.fx}
    content = b64decode(page.evaluate(_READ, [seen_from, camera.width, camera.height, counting]))
    return np.frombuffer(content, np.uint8).reshape(camera.height, camera.width, 4)[::-1, :, :3]


def page_picture(page, model, camera):
    return _pixels(page, model, camera, False)


def texture_reads(page, model, camera):
    return _pixels(page, model, camera, True) @ np.array([1, 256, 0])
