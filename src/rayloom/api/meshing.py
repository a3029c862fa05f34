"""`mesh`."""

from pathlib import Path

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model, inputs_of
from rayloom.base.errors import RayloomError
from rayloom.base.store import output_files
from rayloom.editing.changes import Crop, box_of, subject_of
from rayloom.editing.stored import assembly_of
from rayloom.meshing.extraction import Detail, extract_mesh
from rayloom.meshing.formats import files_for, write_mesh, write_points
from rayloom.meshing.mesh import Mesh
from rayloom.rendering.boxes import Box
from rayloom.rendering.model import Model

_MOST_POINTS = 20_000_000


def mesh(
    model: Model | Place,
    out: Place,
    *,
    crop: Crop = "subject",
    faces: int = Detail.faces,
    resolution: int | None = None,
    texture_size: int = Detail.texture_size,
    points: int | None = None,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Mesh:
    """Write a textured mesh of at most so many `faces` to `out`, a .glb, .ply or .obj, and return it.

    `crop` is "subject" or (x0, y0, z0, x1, y1, z1). `resolution` is the number of voxels along its longest side.
    With `points`, the .ply gets so many coloured points instead of faces.
    """
    path, detail, box = Path(out).expanduser(), Detail(faces, resolution, texture_size), box_of(crop)
    if points is not None and not (path.suffix.lower() == ".ply" and 1 <= points <= _MOST_POINTS):
        raise RayloomError(f"--points takes a number from 1 to {_MOST_POINTS:,}, and an --out that ends in .ply.")
    with output_files(path, files_for(path), force=force, inputs=inputs_of(model)) as output:
        with computing(device, threads):
            made = mesh_of(as_model(model), box, detail)
        if points:
            write_points(output.staging / path.name, made, points)
        else:
            write_mesh(output.staging / path.name, made)
        output.commit(path.name)
    return made


def mesh_of(model: Model, box: Box | None, detail: Detail) -> Mesh:
    """Of the model's subject, or of what is in `box`."""
    roomy = subject_of(assembly_of([model]), box).roomy
    return extract_mesh(model, model.capture.viewpoints, (box and box.overlap(roomy)) or roomy, detail)
