from pathlib import Path

import rayloom
from rayloom.cli.options import Crop, Device, Force, Json, Light, OwnMethod, Threads, Time, show


def mesh(
    model: Path,
    /,
    *,
    out: Path,
    crop: Crop = "subject",
    faces: int = 200_000,
    resolution: int | None = None,
    texture_size: int = 4096,
    points: int | None = None,
    light: Light = None,
    time: Time = None,
    method: OwnMethod = None,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Make a textured mesh or a coloured point cloud of a model.

    Parameters
    ----------
    model
        A model's folder.
    out
        The file to write: .glb, .ply or .obj.
    faces
        The most triangles.
    resolution
        Voxels along the longest side. By default, as many as the photos can tell apart.
    texture_size
        The longest side that the texture may have.
    points
        Write so many coloured points to a .ply, instead of faces.
    """
    made = rayloom.mesh(
        rayloom.load(model, light=light, time=time, method=method),
        out,
        crop=crop or "subject",
        faces=faces,
        resolution=resolution,
        texture_size=texture_size,
        points=points,
        force=force,
        device=device,
        threads=threads,
    )
    count = {"points": points} if points else {"faces": len(made.faces)}
    bounds = {"low": made.vertices.min(0).tolist(), "high": made.vertices.max(0).tolist()}
    text = f"Wrote {points or len(made.faces):,} {next(iter(count))} to {out}."
    show({"out": out, "megabytes": out.expanduser().stat().st_size / 1e6} | count | bounds, as_json, text)
