"""What a scene holds, and how training would frame it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.threads import serial_blas, using_threads
from rayloom.scenes.framing import frame_scene
from rayloom.scenes.photos import Photos
from rayloom.scenes.scene import Scene, View
from rayloom.scenes.sizing import choose_shrink, photo_bytes
from rayloom.training.budget import DEFAULT_SECONDS

_SAMPLED = 25  # So many photos, and half as many neighbours, show how a scene is framed.


def describe_scene(scene: Scene, threads: int | None) -> dict[str, Any]:
    sizes = Counter(f"{view.camera.width}x{view.camera.height}" for view in (*scene.train, *scene.test))
    facts = {
        "kind": "scene",
        "layout": scene.layout,
        "train_views": len(scene.train),
        "test_views": len(scene.test),
        "image_sizes": [size for size, _ in sizes.most_common()],
    }
    with using_threads(threads), serial_blas:
        return facts | _framing(scene) | {"notes": list(scene.notes)}


def _sample(views: Sequence[View]) -> list[View]:
    """Views from all over the capture, and for some of them the next two, in which patches can be matched."""
    if len(views) <= 1.5 * _SAMPLED:
        return list(views)
    spread = np.linspace(0, len(views) - 1, _SAMPLED).round().astype(int)
    chosen = np.unique([*spread, *spread[::4] + 1, *spread[::4] + 2])
    return [views[index] for index in chosen if index < len(views)]


def _framing(scene: Scene) -> dict[str, Any]:
    shrink = choose_shrink(scene.train, DEFAULT_SECONDS["unbounded"])
    views = [view.downscaled(shrink) for view in scene.train]
    some = _sample(views)
    photos = Photos.load(some)
    try:
        framing = frame_scene(replace(scene, train=some), photos, moving=scene.has_times)
    except RayloomError as error:  # Such a scene cannot be trained, but it can be described.
        return {"problem": str(error)}
    space = framing.space
    return space.describe() | {
        "reason": framing.reason + f", in {len(some)} of the photos" * (len(some) < len(views)),
        "up": space.up.tolist(),
        "photo_megabytes": round(photo_bytes(views) / 1e6),
        "default_seconds": DEFAULT_SECONDS[space.kind],
    }
