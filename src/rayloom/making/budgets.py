"""How long `make` trains on the way to Gaussians."""

from collections.abc import Sequence
from typing import NamedTuple

from rayloom.geometry.cameras import Camera
from rayloom.making.job import Job
from rayloom.methods.splats.method import Splats
from rayloom.scenes.readers import load_scene
from rayloom.scenes.sizing import shrink_for_time
from rayloom.training.budget import Budget, effort
from rayloom.training.splats.starting import nerf_budget

_USUAL_SECONDS, _MOST_SECONDS = 45, 600
_USUAL_PIXELS = 150e6  # In all the photos: half a minute of video in 720p.
_MOST_PIXELS = 2e6  # Of one photo. A larger one shows no more of the scene.


class Seconds(NamedTuple):
    nerf: float
    gaussians: float


def default_seconds(cameras: Sequence[Camera]) -> int:
    """More photos show more of a scene, but also more of the same, so the time grows more slowly than they do."""
    pixels = sum(min(camera.width * camera.height, _MOST_PIXELS) for camera in cameras)
    return min(round(_USUAL_SECONDS * max(1, pixels / _USUAL_PIXELS) ** 0.7), _MOST_SECONDS)


def split_seconds(job: Job) -> Seconds:
    """The NeRF gets what `train` would give it ahead of Gaussians."""
    views = load_scene(job.scene, hold_out=job.hold_out).train
    seconds = job.seconds or default_seconds([view.camera for view in views])
    shrink = shrink_for_time(views, effort(Budget(seconds)))
    cameras = [view.camera.downscaled(shrink) for view in views]
    nerf = nerf_budget(Budget(seconds), Splats.Settings(wild=job.wild), cameras).seconds or 0
    return Seconds(nerf, seconds - nerf)
