"""Stepping a module's parameters: Adam, and for hash tables a leaner RMSprop. `torch.optim` takes seconds to import."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from rayloom.base.memory import Lender, aligned_zeros
from rayloom.base.threads import in_parallel, over_spans, thread_count
from rayloom.fields.hashgrid import HashGrid, Pull, in_fixed_order
from rayloom.fields.networks import gradient_array
from rayloom.kernels.descent import TABLE_LANES, Descent, adam, table_rmsprop
from rayloom.kernels.hashgrid import FEATURES

_SHARED_FROM = 2**16  # Fewer values are not worth waking a thread for.


class Adam(NamedTuple):
    beta_1: float = 0.9
    beta_2: float = 0.99
    epsilon: float = 1e-12

    def descent(self, rate: float, decay: float = 0) -> Descent:
        return Descent(*map(np.float32, (rate, 1 - self.beta_1, 1 - self.beta_2, self.epsilon, rate * decay)))


class Optimiser:
    def __init__(self, module: nn.Module, adam: Sequence[float] = ()) -> None:
        self._choice = choice = Adam(*adam)
        self.state: dict[str, np.ndarray] = {}
        self._updates: dict[str, Callable[[int, float], None]] = {}
        grids = {grid.table: grid for grid in module.modules() if isinstance(grid, HashGrid)}
        self._grids = list(grids.values())
        for name, value in module.named_parameters():
            if not value.requires_grad:
                continue
            if value in grids:
                squares = self.state[f"square.{name}"] = aligned_zeros(value.numel() // FEATURES)
                self._updates[name] = _TableUpdate(choice, grids[value], squares)
            else:
                means = self.state[f"mean.{name}"] = aligned_zeros(value.numel())
                squares = self.state[f"square.{name}"] = aligned_zeros(value.numel())
                self._updates[name] = partial(_adam_update, choice, value, means, squares)

    def step(self, count: int, learning_rate: Callable[[str], float]) -> None:
        """Take step number `count`, from 1, and clear the gradients."""
        for name, update in self._updates.items():
            update(count, learning_rate(name) * math.sqrt(1 - self._choice.beta_2**count))

    def release(self) -> None:
        for grid in self._grids:
            grid.pending = None


def _adam_update(choice: Adam, value: Tensor, means: np.ndarray, squares: np.ndarray, count: int, rate: float) -> None:
    if value.grad is not None:
        values, gradient = value.detach().view(-1).numpy(), value.grad.view(-1).numpy()
        descent = choice.descent(rate / (1 - choice.beta_1**count))
        over_spans(
            lambda at: adam(values[at], gradient[at], means[at], squares[at], descent), len(values), _SHARED_FROM
        )


class _TableUpdate:
    """Builds a table's gradient one level at a time and uses it at once, so that it never leaves the cache."""

    def __init__(self, choice: Adam, grid: HashGrid, squares: np.ndarray) -> None:
        self._choice = choice
        self._grid, self._values, self._squares = grid, grid.table.detach().numpy(), squares
        self._scratch = Lender(lambda: aligned_zeros(max(span.stop - span.start for span in grid.spans)))
        grid.pending = []

    def __call__(self, count: int, rate: float) -> None:
        grid, descent = self._grid, self._choice.descent(rate, self._grid.decay)
        pulls, grid.pending = in_fixed_order(grid.pending or []), []
        if grid.table.grad is None and thread_count() <= len(grid.spans):
            in_parallel(partial(self._update_level, pulls, descent), reversed(range(len(grid.spans))))
        else:  # The loss used the table directly, or there are more threads than levels.
            gradient = gradient_array(grid.table)
            grid.scatter(gradient, pulls)
            over_spans(lambda span: self._update(span, gradient[span], descent), len(gradient), TABLE_LANES)

    def _update_level(self, pulls: list[Pull], descent: Descent, level: int) -> None:
        with self._scratch.borrowed() as gradient:
            self._grid.scatter_level(level, gradient, pulls)
            self._update(self._grid.spans[level], gradient, descent)

    def _update(self, span: slice, gradient: np.ndarray, descent: Descent) -> None:
        table_rmsprop(self._values[span], gradient, self._squares[span.start // FEATURES :], descent)
