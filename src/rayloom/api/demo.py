"""`demo`."""

from pathlib import Path

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place
from rayloom.api.rendering import render
from rayloom.api.scoring import evaluate
from rayloom.api.training import train
from rayloom.base.files import check_vacant
from rayloom.base.progress import log
from rayloom.scenes.demo import demo_scene
from rayloom.scenes.writers import write_blender
from rayloom.training.loop import Budget
from rayloom.training.scoring import Scores


def demo(
    out: Place = "rayloom-demo",
    *,
    seconds: float = 15,
    size: int = 256,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Scores:
    """Ray trace a loom at `size` pixels, train on it, score it and render an orbit: out/{scene,run,eval,orbit}."""
    folder = Path(out).expanduser()
    Budget(seconds)
    check_vacant(folder, force=force)
    with computing(device, threads):
        log.info("Ray tracing the built-in scene.")
        write_blender(demo_scene(size), folder / "scene")
        run = train(folder / "scene", folder / "run", seconds=seconds, force=force)
        render(run, folder / "orbit", force=force)
        return evaluate(run, out=folder / "eval", lpips=False, force=force)
