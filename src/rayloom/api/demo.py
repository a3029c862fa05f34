"""`demo`."""

from pathlib import Path

from rayloom.api.machine import Device, computing
from rayloom.api.making import STAGES, Job, Made, Stage, carry_out
from rayloom.api.models import Place
from rayloom.scenes.demo import demo_scene
from rayloom.scenes.layouts.nerf_json import TEST_FILE
from rayloom.scenes.writers import write_blender


def demo(
    out: Place = "rayloom-demo",
    *,
    seconds: float = 15,
    size: int = 256,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Made:
    """`make` on a built-in scene, a loom that is ray traced at `size` pixels. The result is scored as well."""
    folder = Path(out).expanduser()
    job = Job(folder / "scene", folder / "scene", folder, "A loom", seconds, hold_out=8)
    tracing = Stage(
        "scene",
        "Ray tracing a loom",
        lambda _, output: write_blender(demo_scene(size), output.staging / "scene"),
        files=(f"scene/{TEST_FILE}",),
    )
    with computing(device, threads):
        return carry_out(job, [tracing, *STAGES], f"the loom at {size} pixels", [], force=force)
