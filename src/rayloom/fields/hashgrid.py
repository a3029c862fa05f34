"""The multiresolution hash grid as a PyTorch module."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rayloom.base.memory import aligned_zeros
from rayloom.base.threads import in_parallel, over_spans, spans, thread_count
from rayloom.devices.launching import for_each
from rayloom.fields.groups import Group
from rayloom.fields.networks import gradient_array
from rayloom.geometry.space import Triple
from rayloom.kernels import gpu_grid, hashgrid
from rayloom.kernels.hashgrid import FEATURES, LANES, Levels
from rayloom.kernels.variation import KNEE, add_variation_gradient

_PADDING = 16  # The last entry of a level needs a neighbour, and optimisers take 16 entries at a time.
# Multiples of these two fractions of the table spread over it evenly (the R2 sequence), so near cells never collide.
_HASH_Y, _HASH_Z = 0.7548776662466927, 0.5698402909980532

# A gradient of the table that is not scattered yet: points (n, 3), and that of their features (levels, n or more, 4).
PartialGradient = tuple[np.ndarray, np.ndarray]


class HashGrid(nn.Module):
    """Points in the box `extent` -> 4 features for each of `resolutions`, which count cells in one unit."""

    def __init__(self, extent: Triple, resolutions: Sequence[float], table_size: int) -> None:
        super().__init__()
        self.levels, self.spans = _lay_out(extent, resolutions, table_size)
        self.table = nn.Parameter(torch.from_numpy(aligned_zeros(self.spans[-1].stop)))
        nn.init.uniform_(self.table, -1e-4, 1e-4)
        self.width = len(resolutions) * FEATURES
        self.pending: list[PartialGradient] | None = (
            None  # An optimiser may collect gradients here, instead of `table.grad`.
        )
        by_level = list(zip(*self.levels, strict=True))[: len(self.spans)]
        self._single_levels = [Levels(*level)._replace(start=np.int32(0)) for level in by_level]
        self._spares: list[np.ndarray] = []

    def forward(self, points: Tensor) -> Tensor:
        return (_Encode if self.table.is_cpu else _EncodeOnGpu).apply(self.table, points.contiguous(), self)

    def parameter_groups(self) -> list[Group]:
        return [Group("table", [self.table], self)]

    def array(self) -> np.ndarray:
        """The table as the CPU's kernels take it."""
        values = self.table.detach().numpy()
        return values.view(np.uint16) if values.dtype == np.float16 else values

    def keep_as(self, dtype: torch.dtype) -> None:
        """In float16 twice as much of the table stays in the cache. Arrays of it from before are then stale."""
        if self.table.dtype != dtype:
            room = torch.from_numpy(aligned_zeros(len(self.table) * dtype.itemsize // 4)).view(dtype)
            self.table.data, self.table.grad_dtype = room.copy_(self.table.detach()), torch.float32

    def back_propagate(self, partials: Sequence[PartialGradient]) -> None:
        if self.pending is None:
            self.scatter(gradient_array(self.table), partials)
        else:
            self.pending += partials

    def scatter_level(self, level: int, gradient: np.ndarray, partials: Sequence[PartialGradient]) -> None:
        """Add to the `gradient` of one level's span of the table."""
        for points, d_features in partials:
            hashgrid.scatter(gradient, self._single_levels[level], points, d_features[level])

    def scatter(self, d_table: np.ndarray, partials: Sequence[PartialGradient]) -> None:
        """Add to the whole table's gradient. A task owns one level of one copy of it, so nothing needs atomics."""
        groups = spans(len(partials), -(-thread_count() // len(self.spans)))
        self._spares += [aligned_zeros(len(d_table)) for _ in range(len(groups) - 1 - len(self._spares))]
        copies = [d_table, *self._spares][: len(groups)]

        def gather(span: slice) -> None:
            for spare in copies[1:]:
                d_table[span] += spare[span]
                spare[span] = 0

        tasks = [
            (level, copy[span], partials[group])
            for level, span in enumerate(self.spans)
            for copy, group in zip(copies, groups, strict=True)
        ]
        in_parallel(lambda task: self.scatter_level(*task), reversed(tasks))  # The slowest first, to end together.
        if len(copies) > 1:
            over_spans(gather, len(d_table))

    def add_variation_gradient(self, level: int, axis: int, weight: float, gradient: np.ndarray | Tensor) -> None:
        """Add that of one level's total variation along an axis to the `gradient` of its span of the table."""
        own, start = self._single_levels[level], self.spans[level].start
        size, offset = FEATURES * (int(own.mask) + 1), FEATURES * int((1, own.step_y, own.step_z)[axis])
        if isinstance(gradient, np.ndarray):
            add_variation_gradient(self.array()[start : start + size], gradient, offset, np.float32(weight))
        else:
            values = self.table.detach()[start : start + size]
            slopes = (values - values.roll(offset)).clamp(-float(KNEE), float(KNEE))
            gradient[:size].add_(slopes - slopes.roll(-offset), alpha=weight / float(KNEE))


def in_fixed_order(partials: Sequence[PartialGradient]) -> list[PartialGradient]:
    """Threads append their gradients in any order, and the order of a sum changes its rounding."""
    return sorted(partials, key=lambda partial: partial[0][:8].tobytes())


def _lay_out(extent: Triple, resolutions: Sequence[float], table_size: int) -> tuple[Levels, list[slice]]:
    """A level whose corners all fit the table is indexed directly, and takes only the room that it needs."""
    levels, edges = [], [0]
    for resolution in resolutions:
        x, y, z = (int(side * resolution) + 2 if side else 1 for side in extent)  # A picture has no depth.
        size = min(table_size, max(_PADDING, 1 << (x * y * z - 1).bit_length()))
        steps = (x, x * y) if x * y * z <= size else (int(size * _HASH_Y) | 1, int(size * _HASH_Z) | 1)
        levels.append((resolution, steps[0], steps[1] * (z > 1), size - 1, edges[-1] // FEATURES))
        edges.append(edges[-1] + (size + _PADDING) * FEATURES)
    scales, *whole = np.array(levels + [(0,) * 5] * (LANES - len(levels))).T.copy()
    spans = [slice(*pair) for pair in pairwise(edges)]
    return Levels(scales.astype(np.float32), *(column.astype(np.int32) for column in whole)), spans


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, points: Tensor, grid: HashGrid) -> Tensor:
        ctx.save_for_backward(table, points)
        ctx.grid = grid
        values, places = grid.array(), points.detach().numpy()
        features = np.empty((len(places), grid.width), np.float32)
        over_spans(lambda at: hashgrid.encode(values, grid.levels, places[at], features[at]), len(places))
        return torch.from_numpy(features)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_features: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        table, points = ctx.grid.array(), ctx.saved_tensors[1].detach().numpy()
        grid, levels, d_table, d_points = ctx.grid, ctx.grid.levels, None, None
        by_level = d_features.contiguous().view(len(points), len(grid.spans), FEATURES).numpy().transpose(1, 0, 2)
        if ctx.needs_input_grad[0]:
            partials = [(points[at], by_level[:, at]) for at in spans(len(points), thread_count())]
            if grid.pending is None:
                d_table = torch.from_numpy(aligned_zeros(len(table)))
                grid.scatter(d_table.numpy(), partials)
            else:
                grid.pending += partials
        if ctx.needs_input_grad[1]:
            d_points = torch.zeros(len(points), 3)
            result = d_points.numpy()
            over_spans(
                lambda at: hashgrid.position_gradient(table, levels, points[at], by_level[:, at], result[at]),
                len(points),
            )
        return d_table, d_points, None


class _EncodeOnGpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, points: Tensor, grid: HashGrid) -> Tensor:
        ctx.save_for_backward(table, points)
        ctx.levels, features = grid.levels, table.new_empty(len(points), grid.width)
        for_each(features.numel(), gpu_grid.encode, table, grid.levels, points, features)
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_features: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (table, points), d_table, d_points = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            d_table = torch.zeros_like(table)
            for_each(d_features.numel(), gpu_grid.scatter, d_table, ctx.levels, points, d_features)
        if ctx.needs_input_grad[1]:
            d_points = torch.empty_like(points)
            for_each(len(points), gpu_grid.position_gradient, table, ctx.levels, points, d_features, d_points)
        return d_table, d_points, None
