"""Reading a class: a folder of pictures, of slices or of scenes, or one scene whose photos are its instances."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from rayloom.base.errors import RayloomError
from rayloom.base.memory import available_bytes
from rayloom.base.progress import log, progress_bar
from rayloom.base.threads import in_parallel
from rayloom.research.priors.meta import Instance
from rayloom.research.signals.arrays import Source, array_under, is_picture_file, path_of, read_array, read_picture
from rayloom.research.signals.reading import read_ct
from rayloom.scenes.folders import files_in
from rayloom.scenes.readers import is_scene, load_scene
from rayloom.scenes.scene import Scene

Subject = Literal["image", "ct", "object", "place"]

_MOST_PICTURES = 20_000
_LONGEST_SIDE = {"image": 128, "ct": 64}  # A small network holds no more, and each step on a scan needs all its pixels.


def find_instances(source: Any, task: Subject | None) -> tuple[Subject, Sequence[Any]]:
    """What a folder, a `Scene` or a list is a class of, and its scenes, files or arrays. None is read yet."""
    folder = path_of(source)
    if isinstance(source, Scene) or (folder and is_scene(folder)):
        found: Subject = "place"
        instances: Sequence[Any] = [source]
    else:
        instances = _instances_in(folder) if folder else list(source)
        if len(instances) < 2:
            raise RayloomError(
                f"{folder or 'The list'} holds {len(instances)} pictures or scenes, and a class needs at least 2. "
                "Give a folder with one for each instance, or one scene that was photographed in changing light."
            )
        first = path_of(instances[0])
        scenes = isinstance(instances[0], Scene) or (first and first.is_dir())
        found = "object" if scenes else "ct" if first and _is_scan(first) else "image"
    if task not in (None, found) and {task, found} != {"image", "ct"}:
        what = {"object": "a class of scenes", "place": "one scene"}.get(found, "a class of pictures")
        raise RayloomError(f"{folder or 'The input'} is {what}, so `task=` cannot be {task}. Leave it out.")
    return task or found, instances


def _is_scan(path: Path) -> bool:
    """An array's file holds a slice, unless it has colours."""
    if path.suffix.lower() != ".npy":
        return not is_picture_file(path)
    return read_array(path).shape[2:] not in ((3,), (4,))


def _instances_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise RayloomError(f"{folder} {'is a file' if folder.exists() else 'does not exist'}. Name the class's folder.")
    inner = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))
    if scenes := list(filter(is_scene, inner)):
        if others := sorted(set(inner).difference(scenes)):
            log.warning("Leaving out %d folders that hold no scene, such as %s.", len(others), others[0])
        return scenes
    files, strays = sorted((files_in(folder, (".npy", ".npz")), files_in(folder)), key=len, reverse=True)
    if strays:  # Labels beside pictures, or previews beside slices.
        log.warning("A class is either pictures or arrays. Leaving out %d files, such as %s.", len(strays), strays[0])
    return _instances_in(inner[0]) if len(inner) == 1 and not files else files  # SRN's archives unpack two deep.


def read_scenes(instances: Sequence[Any], downscale: float) -> list[Scene]:
    def read(instance: Any) -> Scene:
        return (
            instance.downscaled(downscale) if isinstance(instance, Scene) else load_scene(instance, downscale=downscale)
        )

    return _each(read, instances)


def read_pictures(instances: Sequence[Source], task: str, downscale: float) -> list[Tensor]:
    """(height, width, channels) in float16, shrunk to what is learnt from. Of very many, an even choice."""
    side = _LONGEST_SIDE[task]
    most = max(2, min(_MOST_PICTURES, available_bytes() // (2 * 6 * side**2)))
    if len(instances) > most:
        log.info("Reading %d of the %d pictures.", most, len(instances))
        instances = [instances[index * len(instances) // most] for index in range(most)]

    def read(instance: Source) -> Tensor:
        picture = _slice(instance, downscale) if task == "ct" else torch.from_numpy(read_picture(instance, downscale))
        shrink = max(1, max(picture.shape[:2]) / side)
        height, width = (max(1, round(length / shrink)) for length in picture.shape[:2])
        small = functional.adaptive_avg_pool2d(picture.permute(2, 0, 1), (height, width)).permute(1, 2, 0).half()
        return small.contiguous().expand(-1, -1, 3 if task == "image" else 1)

    return _each(read, instances)


def _slice(instance: Source, downscale: float) -> Tensor:
    """A sinogram that comes with its angles stands for its filtered back-projection."""
    measured = array_under(instance, ["angles", "theta"]) is not None
    scan = read_ct(instance, projections=None if measured else 1, downscale=downscale)
    if scan.truth is not None:
        return scan.truth
    return scan.projector.filtered_back_projection(scan.measurements * max(scan.shape)).clamp(0, 1)[..., None]


def _each(read: Callable[[Any], Instance], instances: Sequence[Any]) -> list[Instance]:
    with progress_bar("Reading") as report:

        def read_one(index: int) -> Instance:
            report(index / len(instances))
            return read(instances[index])

        return in_parallel(read_one, range(len(instances)))
