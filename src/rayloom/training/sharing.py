"""One batch learnt by several ranks. Each takes a slice of it, and all end with the whole batch's gradient."""

import numpy as np
import torch
from safetensors import torch as tensor_files

from rayloom.fields.hashgrid import HashGrid, PartialGradient, in_fixed_order
from rayloom.fields.rows import RowGradient, Rows
from rayloom.kernels.hashgrid import FEATURES
from rayloom.methods.steps import Batch, Outcome
from rayloom.methods.trainable import RayTrainable
from rayloom.training.ranks import Ranks


def backward_together(method: RayTrainable, batch: Batch, ranks: Ranks) -> Outcome:
    """`method.learn(batch)`. A step touches little of a hash table, so its gradient travels as a sparse list."""
    if ranks.count == 1:
        return method.learn(batch)
    colours, samples = method.learn(batch.pick(ranks.share(len(batch.targets))))
    grids = [grid for grid in method.modules() if isinstance(grid, HashGrid) and grid.pending is not None]
    sparse = {grid.table for grid in grids if grid.table.grad is None}
    for rows in method.parameters():
        if isinstance(rows, Rows) and rows.pending is not None:
            _exchange(rows, ranks)
            sparse |= {rows} if rows.grad is None else set()
    dense = [value for value in method.parameters() if value.requires_grad and value not in sparse]
    for value in dense:
        value.grad = torch.zeros_like(value) if value.grad is None else value.grad
    ranks.add_up([value.grad for value in dense if value.grad is not None])
    ours = [np.array([samples], np.int64), colours.cpu().numpy().ravel(), *map(_packed, grids)]
    counts, shares, *partials = zip(*ranks.gathered(ours), strict=True)
    for grid, theirs in zip(grids, partials, strict=True):
        grid.pending = [_unpacked(grid, numbers) for numbers in theirs]
    return Outcome(torch.from_numpy(np.concatenate(shares)).view(-1, 3).to(colours.device), int(np.sum(counts)))


def _exchange(rows: Rows, ranks: Ranks) -> None:
    """Leave every rank with the sparse gradients of all."""
    parts = [part for partial in rows.take_gradients() for part in partial]
    named = {str(number): part.contiguous().cpu() for number, part in enumerate(parts)}
    for theirs in map(tensor_files.load, ranks.collected([tensor_files.save(named)])):
        parts = [theirs[str(number)].to(rows.device) for number in range(len(theirs))]
        rows.pending = [*(rows.pending or []), *map(RowGradient, parts[::3], parts[1::3], parts[2::3])]


def _packed(grid: HashGrid) -> np.ndarray:
    """A grid's pending gradients as one array: all points, then each level's features."""
    partials = in_fixed_order(grid.pending or [])
    levels = [d_features[level, : len(points)] for level in range(len(grid.spans)) for points, d_features in partials]
    return np.concatenate([np.zeros(0, np.float32), *(points for points, _ in partials), *levels], axis=None)


def _unpacked(grid: HashGrid, numbers: np.ndarray) -> PartialGradient:
    count = len(numbers) // (3 + grid.width)
    return numbers[: 3 * count].reshape(count, 3), numbers[3 * count :].reshape(len(grid.spans), count, FEATURES)
