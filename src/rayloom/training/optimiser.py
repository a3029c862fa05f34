"""Stepping parameters: Adam, a leaner RMSprop for tables, SOAP for small matrices. `torch.optim` is slow to import."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rayloom.base.memory import Lender, aligned_zeros
from rayloom.base.threads import in_parallel, over_spans, thread_count
from rayloom.devices.launching import for_each
from rayloom.fields.hashgrid import HashGrid, Pull, in_fixed_order
from rayloom.fields.networks import TinyNetwork, gradient_array
from rayloom.fields.rows import Rows
from rayloom.kernels.descent import (
    TABLE_LANES,
    Descent,
    adam,
    adam_value,
    rmsprop_row,
    row_rmsprop,
    scatter_rows,
    table_rmsprop,
)
from rayloom.kernels.hashgrid import FEATURES
from rayloom.kernels.simd import HAS_FLOAT16
from rayloom.training.soap import Soap

_SHARED_FROM = 2**16  # Fewer values are not worth waking a thread for.


class Adam(NamedTuple):
    beta_1: float = 0.9
    beta_2: float = 0.99
    epsilon: float = 1e-12

    def descent(self, rate: float, decay: float = 0) -> Descent:
        return Descent(*map(np.float32, (rate, 1 - self.beta_1, 1 - self.beta_2, self.epsilon, rate * decay)))


class Optimiser:
    def __init__(self, module: nn.Module, adam: Sequence[float] = ()) -> None:
        self._choice = Adam(*adam)
        self._state: dict[str, np.ndarray | Tensor] = {}
        self._grids = {grid.table: grid for grid in module.modules() if isinstance(grid, HashGrid)}
        networks = [network for network in module.modules() if isinstance(network, TinyNetwork) and network.soap]
        self._soaped = {matrix for network in networks for matrix in network.weights}
        values = {name: value for name, value in module.named_parameters() if value.requires_grad}
        self._rows = {name: value for name, value in values.items() if isinstance(value, Rows)}
        self._updates = {name: self._update_for(name, value) for name, value in values.items()}
        for rows in self._rows.values():
            rows.origins = None

    @property
    def state(self) -> dict[str, np.ndarray | Tensor]:
        self._follow_rows()
        return self._state

    def step(self, count: int, learning_rate: Callable[[str], float]) -> None:
        """Take step number `count`, from 1, and clear the gradients."""
        self._follow_rows()
        for name, update in self._updates.items():
            update(count, learning_rate(name) * math.sqrt(1 - self._choice.beta_2**count))

    def release(self) -> None:
        for grid in self._grids.values():
            grid.pending = None
            grid.keep_as(torch.float32)
        for rows in self._rows.values():
            rows.pending = None

    def _update_for(self, name: str, value: nn.Parameter) -> Callable[[int, float], None]:
        def state(kind: str, size: int) -> Any:
            self._state[f"{kind}.{name}"] = zeros = aligned_zeros(size) if value.is_cpu else value.new_zeros(size)
            return zeros

        if value in self._soaped:  # A GPU's steps are bound by launches, so it leaves the bases as they are.
            soap = Soap.new(*value.shape)
            self._state |= {f"{kind}.{name}": array for kind, array in soap._asdict().items()}
            if value.is_cpu:
                moments = (state(kind, value.numel()).reshape(value.shape) for kind in ("mean", "square"))
                return partial(_soap_update, self._choice, value, soap, *moments)
        if not value.is_cpu:
            grid = self._grids.get(value)
            if grid or (isinstance(value, Rows) and value.lean):
                squares = state("square", value.numel() // FEATURES if grid else len(value))
                return partial(_gpu_rmsprop, self._choice, value, squares, grid.decay if grid else 0)
            return partial(_gpu_adam, self._choice, value, state("mean", value.numel()), state("square", value.numel()))
        if value in self._grids:
            return _TableUpdate(self._choice, self._grids[value], state("square", value.numel() // FEATURES))
        if isinstance(value, Rows) and value.lean:
            return _RowUpdate(self._choice, value, state("square", len(value)))
        return partial(_adam_update, self._choice, value, state("mean", value.numel()), state("square", value.numel()))

    def _follow_rows(self) -> None:
        """Give new rows the state of those that they came from. From zero, their first steps would be far too long."""
        for name, rows in self._rows.items():
            if rows.origins is not None:
                before = {key: array for key, array in self._state.items() if key.partition(".")[2] == name}
                self._updates[name] = self._update_for(name, rows)
                for key, old in before.items():
                    new = torch.as_tensor(self._state[key]).view(len(rows), -1)
                    new[:] = torch.as_tensor(old).view(-1, new.shape[1])[rows.origins]
                    new *= rows.calm ** (2 if key.startswith("square") else 1)
                rows.origins = None


def _adam_update(choice: Adam, value: Tensor, means: np.ndarray, squares: np.ndarray, count: int, rate: float) -> None:
    if value.grad is not None:
        values, gradient = value.detach().view(-1).numpy(), value.grad.view(-1).numpy()
        descent = choice.descent(rate / (1 - choice.beta_1**count))
        over_spans(
            lambda at: adam(values[at], gradient[at], means[at], squares[at], descent), len(values), _SHARED_FROM
        )


def _soap_update(
    choice: Adam, value: Tensor, soap: Soap, means: np.ndarray, squares: np.ndarray, count: int, rate: float
) -> None:
    if value.grad is not None:
        values, gradient = value.detach().numpy(), value.grad.numpy()
        values -= soap.move(gradient, means, squares, choice.descent(rate / (1 - choice.beta_1**count)), count)
        gradient[:] = 0


def _gpu_adam(choice: Adam, value: Tensor, means: Tensor, squares: Tensor, count: int, rate: float) -> None:
    if value.grad is not None:
        descent = choice.descent(rate / (1 - choice.beta_1**count))
        for_each(len(means), adam_value, value.detach().view(-1), value.grad.reshape(-1), means, squares, descent)
        value.grad = None


def _gpu_rmsprop(choice: Adam, value: Tensor, squares: Tensor, decay: float, count: int, rate: float) -> None:
    if value.grad is not None:
        values, gradient = value.detach().view(len(squares), -1), value.grad.reshape(len(squares), -1)
        for_each(len(squares), rmsprop_row, values, gradient, squares, choice.descent(rate, decay))
        value.grad = None


class _TableUpdate:
    """Builds a table's gradient one level at a time and uses it at once, so that it never leaves the cache."""

    def __init__(self, choice: Adam, grid: HashGrid, squares: np.ndarray) -> None:
        self._choice = choice
        self._grid, self._squares = grid, squares
        self._scratch = Lender(lambda: aligned_zeros(max(span.stop - span.start for span in grid.spans)))
        grid.pending = []
        if grid.halved and HAS_FLOAT16:
            grid.keep_as(torch.float16)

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
        table_rmsprop(self._grid.array()[span], gradient, self._squares[span.start // FEATURES :], descent)


class _RowUpdate:
    """Steps only the rows that got a gradient. Each thread owns a run of rows, so nothing needs atomics."""

    def __init__(self, choice: Adam, rows: Rows, squares: np.ndarray) -> None:
        self._choice, self._rows, self._squares = choice, rows, squares
        self._gradient = aligned_zeros(*rows.shape)
        rows.pending = rows.pending or []

    def __call__(self, count: int, rate: float) -> None:
        rows, descent = self._rows, self._choice.descent(rate)
        values, pulls = rows.detach().numpy(), [[part.numpy() for part in pull] for pull in rows.take_pulls()]
        gradient = self._gradient if rows.grad is None else rows.grad.numpy()  # The loss may use the rows directly.

        def update(span: slice) -> None:
            touched = np.full(span.stop - span.start, rows.grad is not None)
            for pull in pulls:
                scatter_rows(gradient[span], touched, span.start, *pull)
            row_rmsprop(values[span], gradient[span], self._squares[span], np.flatnonzero(touched), descent)

        over_spans(update, len(rows))
