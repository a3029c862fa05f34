"""A class of scenes for the kinds that give each instance a code, in place of adapted weights: NeRF-VAE and ShaRF."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rayloom.base.errors import explained
from rayloom.devices.seeding import seeded
from rayloom.geometry.space import Space, Triple
from rayloom.methods.hash.method import Hash
from rayloom.methods.registry import checked_settings
from rayloom.methods.steps import Moment
from rayloom.rendering.model import Capture
from rayloom.research.priors.latent.conditional import Conditional, Group
from rayloom.research.priors.latent.posed import Posed
from rayloom.research.priors.latent.scaffolds import scaffolds_of
from rayloom.research.priors.latent.sharf import SharfDesign
from rayloom.research.priors.latent.vae import VaeDesign
from rayloom.research.priors.meta import Pacing, Rng
from rayloom.research.priors.starts.fields import FieldStart, albums_of, backdrops_of, shared_framing
from rayloom.scenes.framing import Framing
from rayloom.scenes.photos import Photos
from rayloom.scenes.scene import Scene

Coding = VaeDesign | SharfDesign

DESIGNS: dict[str, type[Coding]] = {"vae": VaeDesign, "sharf": SharfDesign}
_PACINGS = {
    "vae": {"inner_rate": 0.1, "inner_batch": 384, "outer_rate": 0.008, "fit_steps": 0},
    "sharf": {"inner_rate": 0.15, "inner_batch": 512, "outer_rate": 0.008, "fit_steps": 120},
}
_FIELD: dict[str, Any] = {"huber": 1, "distortion": 0, "crowding": 0}  # The loss is a Gaussian's.
_FIELD |= {"negligible": 0.0005, "faintest": 0.003, "cutoff": 0.01}  # Uncertain density is faint, and must count.
_FIELD |= {"batch": 2**14, "learning_rate": 0.005, "network_rate": 0.003, "decay": 0}  # For `train`, which may go on.
_MEASURED, _SEARCH_CELLS = 128, 48  # So many instances' hulls are found on a grid of so many cells a side.


@dataclass(eq=False)
class LatentFamily:
    instances: Sequence[Posed]
    description: FieldStart
    coding: Coding
    start: Conditional
    recipe: Pacing
    progress: float = 0

    @classmethod
    def of(cls, scenes: Sequence[Scene], kind: str, seed: int, settings: Mapping[str, Any]) -> "LatentFamily":
        with explained("The prior's settings"):
            paced = {name: value for name, value in settings.items() if name in Pacing.model_fields}
            recipe = Pacing.model_validate(_PACINGS[kind] | paced)
            coding = DESIGNS[kind].model_validate({n: v for n, v in settings.items() if n not in paced})
        albums = albums_of(scenes, coding.photo_side)
        framing = shared_framing(scenes, albums)
        backdrops = backdrops_of(albums, framing.space, framing.backdrop)
        space = _tight_space(framing, albums, backdrops)
        checked = checked_settings(Hash, _FIELD | coding.sizes() | {"samples": 3 * coding.voxels})
        description = FieldStart(
            task="object",
            settings=dataclasses.asdict(checked),
            space=space,
            backdrop=framing.backdrop,
            capture=Capture.of(scenes[0], None),
        )
        with seeded(seed):
            start = coding.module(Hash(space, checked), len(scenes))
        instances = [Posed(album, space, backdrop) for album, backdrop in zip(albums, backdrops, strict=True)]
        if isinstance(coding, SharfDesign) and coding.scaffold:
            folders = [scene.source if coding.meshes else None for scene in scenes]
            for instance, scaffold in zip(instances, scaffolds_of(instances, folders, start), strict=True):
                instance.scaffold = scaffold
        return cls(instances, description, coding, start, recipe)

    def new_copy(self) -> Conditional:
        return blank_module(self.description, self.coding, len(self.instances))

    def prepare(self, moment: Moment) -> None:
        self.progress = moment.progress

    def rate_factor(self, parameter: str) -> float:
        return self.start.rate_factor(parameter)

    def differentiate(self, copy: Conditional, rng: Rng) -> float:
        numbers = rng.choice(len(self.instances), min(self.coding.group, len(self.instances)), replace=False)
        instances = [self.instances[number] for number in numbers]
        return copy.differentiate(Group(numbers, instances, self.recipe.inner_batch, self.progress), rng)


def blank_module(start: FieldStart, coding: Coding, instances: int) -> Conditional:
    with seeded(0):
        return coding.module(start.module(), instances)


def _tight_space(framing: Framing, albums: Sequence[Photos], backdrops: Sequence[Triple | None]) -> Space:
    """A tighter box than framing gives, since that carves by tiles and this field has few voxels to spare."""
    space = framing.space
    if framing.outlines is None:
        return space
    cell = np.array(space.extent) / _SEARCH_CELLS
    points = ((np.indices((_SEARCH_CELLS,) * 3).reshape(3, -1).T + 0.5) * cell).astype(np.float32, order="C")
    measured = range(0, len(albums), math.ceil(len(albums) / _MEASURED))
    instances = (Posed(albums[number], space, backdrops[number]) for number in measured)
    inside = points[np.any([instance.hull(points) > 0 for instance in instances], 0)]
    if not len(inside):
        return space
    box = Space.around(inside.min(0) - 1.5 * cell, inside.max(0) + 1.5 * cell, space.pixel_size, space.background)
    return replace(box, field_from_world=box.field_from_world @ space.field_from_world)
