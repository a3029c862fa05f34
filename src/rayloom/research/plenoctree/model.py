"""PlenOctrees (Yu et al. 2021).

NeRF-SH gives each point a density and the spherical-harmonic coefficients of its colour, and never sees a direction
(`factorised.py`). An octree tabulates it where the training views see anything, and its leaves are then tuned on the
photos (`leaves.py`). A ray takes one segment for each leaf that it crosses (`research/plenoctree/kernels/octree.py`).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from rayloom.baking.students.base import DistillationContext
from rayloom.base.progress import log
from rayloom.base.threads import spans_up_to
from rayloom.fields.base import Preset
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.space import Space
from rayloom.research.plenoctree.factorised import Factorised, like_nerf
from rayloom.research.plenoctree.kernels.octree import UNIT
from rayloom.research.plenoctree.leaves import Leaves
from rayloom.research.plenoctree.octree import filled_octants

NPZ_FILE = "tree.npz"
_LEAVES_AT_ONCE = 8192


class Harmonics(nn.Module):
    def forward(self, directions: Tensor) -> Tensor:
        return torch.stack(harmonics(*directions.T.contiguous()), 1)


def paper(space: Space) -> dict[str, Any]:
    """The authors' configuration for Blender scenes. Their rate of 1e7 is for a mean over an 800x800 picture.

    Unlike in their code, rays take even steps through the teacher's occupied cells, and density is an exponential,
    whose logarithm tuning moves. Leaves move after every few rays, and no views are kept back to stop early.
    """
    field = {"width": 256, "decay": 0.01, "emptiness": 1e-3}
    tree = {"resolution": 512, "least_weight": 1e-3, "leaf_samples": 256}
    rate = 1e7 * 2 / (3 * 800**2)
    return like_nerf() | field | tree | {"passes": 80, "colour_rate": rate, "gloss_rate": rate, "density_rate": rate}


class PlenOctree(Leaves):
    @dataclass(frozen=True)
    class Settings(Leaves.Settings):
        npz: bool = True
        """Also write the tree as svox and volrend read it."""

    presets: ClassVar[dict[str, Preset]] = {"paper": paper}

    @classmethod
    def blank(cls, space: Space, settings: Any, nodes: int, leaves: int) -> Self:
        return cls(space, settings, nodes, leaves, HARMONICS, torch.zeros(0, 0, HARMONICS))

    @classmethod
    def untrained_field(cls, context: DistillationContext, settings: Any) -> Factorised:
        """NeRF-SH."""
        return Factorised(context, settings, Harmonics(), HARMONICS)

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        if self.settings.npz and self.space.kind != "object":
            log.info("This scene gets no %s: svox and volrend do not know how its space is folded.", NPZ_FILE)
        return {NPZ_FILE: self.write_npz} if self.settings.npz and self.space.kind == "object" else {}

    def write_npz(self, path: Path) -> None:
        """An `N3Tree` in the world's units. It cannot be turned, so its axes are the field's: see `tree_from_world`."""
        space, octree = self.space, self.octree
        parents, octants = filled_octants(octree.to_bytes()).nonzero()
        slots, nodes = 8 * parents + octants, len(self.nodes)  # Those of nodes 1, 2 and so on, and then of the leaves.
        child = np.zeros(8 * nodes, np.int32)
        child[slots[: nodes - 1]] = np.arange(1, nodes) - parents[: nodes - 1]
        depths = np.repeat(np.arange(octree.depth), list(map(len, octree.levels)))
        share = self.settings.resolution / 2**octree.depth  # Of the root's side, that one unit of the grid takes.
        with path.open("wb") as file:
            np.savez(
                file,
                data=self._slot_values(slots[nodes - 1 :]).reshape(nodes, 2, 2, 2, -1),
                data_dim=np.int64(3 * HARMONICS + 1),
                data_format=f"SH{HARMONICS}",
                child=child.reshape(nodes, 2, 2, 2),
                parent_depth=np.column_stack([np.append(0, slots[: nodes - 1]), depths]).astype(np.int32),
                n_internal=nodes,
                n_free=0,
                depth_limit=octree.depth,
                geom_resize_fact=1.0,
                invradius3=np.full(3, share * space.scale, np.float32),
                offset=(share * space.field_from_world[:3, 3]).astype(np.float32),
                tree_from_world=space.field_from_world[:3, :3] / space.scale,
            )

    def _slot_values(self, slots: np.ndarray) -> np.ndarray:
        """Half floats for every octant of every node: red's coefficients, green's, blue's, and density."""
        values = torch.from_numpy(np.zeros((8 * len(self.nodes), 3 * HARMONICS + 1), np.float16))
        signed = UNIT * (-1.0) ** torch.arange(HARMONICS)  # Their harmonics have the Condon-Shortley signs.
        for span in spans_up_to(len(slots), _LEAVES_AT_ONCE):
            colour = (self.coefficients[1:][span] * signed).flatten(1)
            density = (self.densities[1:][span, None] * self.space.scale).clamp(max=torch.finfo(torch.half).max)
            values[torch.from_numpy(slots[span])] = torch.cat([colour, density], 1).half()
        return values.numpy()
