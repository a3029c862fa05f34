"""The baked form in memory: 8-bit voxels in blocks, and a shader."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from rayloom.baking.blocks import Blocks
from rayloom.baking.snerg.kernels import voxels as kernels
from rayloom.baking.snerg.kernels.gpu import look_up_voxels, voxel_pre_pass
from rayloom.baking.snerg.kernels.voxels import AIR, FAINTEST, OPAQUE, Grid
from rayloom.base.runner import Runner
from rayloom.base.threads import in_parallel, spans_up_to
from rayloom.devices.launching import for_each
from rayloom.fields.networks import TinyNetwork
from rayloom.kernels.blocks import BLOCK, CORNERS, CUTOFF
from rayloom.kernels.bundles import LANES
from rayloom.kernels.fused import CHANNELS
from rayloom.kernels.marching import MarchGrid
from rayloom.methods.hash.method import deferred_shading
from rayloom.rendering.parallel import rendered_by
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.samplers import pre_pass
from rayloom.rendering.volume import Volume

_BLOCKS_AT_ONCE = 8192


class Snerg(Volume):
    """Frames come from a kernel of its own. As a `Volume` it is also a field, which can be baked again."""

    @dataclass(frozen=True)
    class Settings(Volume.Settings):
        finest: int = 1

    rays_at_once = 16384

    def __init__(
        self, blocks: Blocks, step: float, codes: np.ndarray, gain: float, basis: np.ndarray, shader: TinyNetwork
    ) -> None:
        """`codes` has a row for each voxel and one for the void. `gain` and `basis` are as in `Grid`."""
        super().__init__(blocks.space, self.Settings(cutoff=CUTOFF, finest=BLOCK * blocks.resolution))
        self.blocks, self.shader = blocks, shader
        self.grid = Grid(blocks.march_grid(step), blocks.entries, np.float32(gain), basis.astype("f4"), shader.arrays())
        self.atlas = _atlas(blocks, codes)
        self._runner = Runner(lambda: kernels.new_workspace(self.grid.shader))

    def march_grid(self) -> MarchGrid:
        return self.grid.march_grid

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        grid, points = self.grid, points.detach().float().contiguous()
        channels, basis = points.new_zeros(len(points), CHANNELS), points.new_tensor(grid.basis)
        if points.is_cpu:
            kernels.look_up(grid, self.atlas, points.numpy(), channels.numpy())
        else:
            places = points * float(grid.march_grid.resolution * BLOCK)
            for_each(len(points), look_up_voxels, grid.entries, self.atlas, places, channels)
        optical_depth = (channels[:, 0] * float(self.grid.gain) + AIR).clamp(max=OPAQUE).exp()
        density = optical_depth * (optical_depth > FAINTEST) / float(self.grid.march_grid.step)
        return density, channels[:, 1:] @ basis[1:, 1:] + basis[0, 1:]

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        return deferred_shading(self.shader, sums, alpha, directions)

    def render_rays(self, rays: Rays) -> Rendered:
        if not rays.origins.is_cpu:
            grid = self.grid
            coded, disparity, _ = pre_pass(
                voxel_pre_pass, (grid.entries, self.atlas, grid.gain), rays, grid.march_grid, CUTOFF
            )
            sums = coded @ coded.new_tensor(grid.basis)
            return self.shaded(rays, sums[:, 1:], sums[:, 0], disparity)
        render = partial(kernels.render_rays, self.grid, self.atlas)
        return rendered_by(partial(self._runner.call, render), rays, 8 * LANES)


def _atlas(blocks: Blocks, codes: np.ndarray) -> np.ndarray:
    """Each block with its neighbours' faces. Those are copied, never stored, so no codec can open a seam."""
    atlas, rows = np.empty(len(blocks) * CORNERS, np.uint64), codes.view(np.uint64).ravel()

    def fill(span: slice) -> None:
        rows.take(blocks.owners(span), out=atlas[span.start * CORNERS : span.stop * CORNERS], mode="clip")

    in_parallel(fill, spans_up_to(len(blocks), _BLOCKS_AT_ONCE))
    return atlas.view(np.uint8).reshape(-1, CHANNELS)
