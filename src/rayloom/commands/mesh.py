from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from rayloom.baking.splats import holds_gaussians
from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.progress import log
from rayloom.base.store import output_files
from rayloom.commands.options import Crop, Device, Distance, Force, Light, OwnMethod, Size, Threads, Time, Upright
from rayloom.commands.printing import Show, measures
from rayloom.devices.computing import computing
from rayloom.editing.assembly import Assembly
from rayloom.editing.changes import Changes, names_object, subject_of
from rayloom.editing.stored import assembly_of
from rayloom.editing.subject import Subject
from rayloom.geometry.rigs import frame_along
from rayloom.meshing.extraction import Detail, Region, extract_mesh
from rayloom.meshing.formats import files_for, write_mesh
from rayloom.meshing.formats.ply import write_points
from rayloom.meshing.mesh import Mesh
from rayloom.models.inputs import inputs_of
from rayloom.models.opening import as_model
from rayloom.models.sources import views_for
from rayloom.rendering.boxes import Box
from rayloom.rendering.model import Model

_MOST_POINTS = 20_000_000


def mesh(
    model: Model | Place,
    out: Place | None = None,
    *,
    crop: Crop = "subject",
    closed: bool | None = None,
    upright: Upright = False,
    size: Size = None,
    distance: Distance = None,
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
        out: The file to write: .glb, .obj, .ply, .stl or .usdz.
        closed: Make a watertight solid, with what no camera saw filled in. By default, only for .stl.
        faces: The most triangles.
        resolution: Voxels along the longest side. By default, as many as the photos can tell apart.
        texture_size: The longest side that the texture may have.
        points: Write so many coloured points to a .ply, instead of faces.
    """
    path = None if out is None else Path(out).expanduser()
    closed = bool(path and path.suffix.lower() == ".stl") if closed is None else closed
    detail, changes = Detail(faces, resolution, texture_size, closed), Changes(None, crop, upright, size, distance)
    if points is not None and not (path and path.suffix.lower() == ".ply" and 1 <= points <= _MOST_POINTS):
        raise RayloomError(f"`points=` takes a number from 1 to {_MOST_POINTS:,}, and an `out=` that ends in .ply.")
    with computing(device, threads), ExitStack() as stack:
        model = as_model(model, method=method, light=light, time=time)
        output = path and stack.enter_context(output_files(path, files_for(path), force=force, inputs=inputs_of(model)))
        made = _meshed(assembly_of([model]), changes, detail)
        if path and output:
            if points:
                write_points(output.staging / path.name, made, points)
            else:
                write_mesh(output.staging / path.name, made)
            output.commit(path.name)
    return made


def _meshed(whole: Assembly, changes: Changes, detail: Detail) -> Mesh:
    log.info("Finding the subject.")
    if (subject := subject_of(whole, changes.crop)).is_scene:
        log.info("The cameras circle no subject, so all that lies near them is meshed. `crop=` chooses a part.")
    made, tight = _extracted(whole, subject, detail), subject.tight
    if changes.size and names_object(changes.crop):  # The mesh is all object, so it can have exactly that size.
        tight = Box.around(made.vertices, tight.axes)
    placed = changes.placed(whole, tight)
    new_from_world = placed.parts[0].world_from_source @ np.linalg.inv(whole.parts[0].world_from_source)
    return made.moved(new_from_world, placed.space.up)


def _extracted(whole: Assembly, subject: Subject, detail: Detail) -> Mesh:
    """A single model is meshed in its own world, where its photos are, and where what was cropped still hides it."""
    first, *others = whole.cropped(subject.crops).parts
    soft = all(map(holds_gaussians, whole.parts))
    if others or first.holes:  # No photo shows that.
        cameras = [*whole.cameras().values(), *whole.cameras("around").values()]
        return extract_mesh(
            whole, cameras, None, Region(subject.tight, subject.crops, subject.stands), detail, soft=soft
        )
    source, tight = first.source, subject.tight.moved(np.linalg.inv(first.world_from_source))
    region = Region(tight, first.crops, subject.stands)
    made = extract_mesh(source, source.capture.viewpoints, views_for(source), region, detail, soft=soft)
    return made.moved(first.world_from_source, whole.space.up)


def report(made: Mesh, show: Show, /, out: Path, points: int | None = None, **_: Any) -> None:
    what, count = ("points", points) if points else ("faces", len(made.faces))
    sides = np.ptp(made.vertices @ frame_along(made.up).T, axis=0).tolist()
    facts = {"out": out, "megabytes": out.expanduser().stat().st_size / 1e6, what: count, "size": sides}
    bounds = {"low": made.vertices.min(0).tolist(), "high": made.vertices.max(0).tolist()}
    show(facts | bounds, f"Wrote {count:,} {what} to {out}. They measure {measures(sides)}.")
