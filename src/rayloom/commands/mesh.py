from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.progress import log
from rayloom.base.store import output_files
from rayloom.commands.options import Crop, Device, Force, Light, OwnMethod, Threads, Time
from rayloom.commands.printing import Show
from rayloom.devices.computing import computing
from rayloom.editing.changes import box_of, subject_of
from rayloom.editing.stored import assembly_of
from rayloom.meshing.extraction import Detail, extract_mesh
from rayloom.meshing.formats import files_for, write_mesh
from rayloom.meshing.formats.ply import write_points
from rayloom.meshing.mesh import Mesh
from rayloom.models.inputs import inputs_of
from rayloom.models.opening import as_model
from rayloom.rendering.model import Model

_MOST_POINTS = 20_000_000


def mesh(
    model: Model | Place,
    out: Place | None = None,
    *,
    crop: Crop = "subject",
    faces: int = 200_000,
    resolution: int | None = None,
    texture_size: int = 4096,
    points: int | None = None,
    light: Light = None,
    time: Time = None,
    method: OwnMethod = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
) -> Mesh:
    """Make a textured mesh or a coloured point cloud of a model.

    Args:
        model: A run, or a baked or edited model.
        out: The file to write: .glb, .obj or .ply.
        faces: The most triangles.
        resolution: Voxels along the longest side. By default, as many as the photos can tell apart.
        texture_size: The longest side that the texture may have.
        points: Write so many coloured points to a .ply, instead of faces.
    """
    path = None if out is None else Path(out).expanduser()
    detail, box = Detail(faces, resolution, texture_size), box_of(crop)
    if points is not None and not (path and path.suffix.lower() == ".ply" and 1 <= points <= _MOST_POINTS):
        raise RayloomError(f"`points=` takes a number from 1 to {_MOST_POINTS:,}, and an `out=` that ends in .ply.")
    with computing(device, threads), ExitStack() as stack:
        model = as_model(model, method=method, light=light, time=time)
        output = path and stack.enter_context(output_files(path, files_for(path), force=force, inputs=inputs_of(model)))
        log.info("Finding the subject, and then meshing it.")
        roomy = subject_of(assembly_of([model]), box).roomy
        made = extract_mesh(model, model.capture.viewpoints, (box and box.overlap(roomy)) or roomy, detail)
        if path and output:
            if points:
                write_points(output.staging / path.name, made, points)
            else:
                write_mesh(output.staging / path.name, made)
            output.commit(path.name)
    return made


def report(made: Mesh, show: Show, /, out: Path, points: int | None = None, **_: Any) -> None:
    what, count = ("points", points) if points else ("faces", len(made.faces))
    facts = {"out": out, "megabytes": out.expanduser().stat().st_size / 1e6, what: count}
    bounds = {"low": made.vertices.min(0).tolist(), "high": made.vertices.max(0).tolist()}
    show(facts | bounds, f"Wrote {count:,} {what} to {out}.")
