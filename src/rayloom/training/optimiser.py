"""Stepping each parameter by the rule of its group (`fields/groups.py`). `torch.optim` is slow to import.

A *rule* makes a parameter's update, for the device that it is on, and keeps its state in arrays that it asks for.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rayloom.base.memory import Pool, aligned_zeros
from rayloom.base.threads import in_parallel, over_spans, thread_count
from rayloom.devices.launching import for_each
from rayloom.fields.groups import Group, groups_of
from rayloom.fields.hashgrid import PartialGradient, in_fixed_order
from rayloom.fields.networks import gradient_array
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


Update = Callable[[int, float], None]  # Takes the step's number and the learning rate.


class _Slot(NamedTuple):
    """A parameter, as a rule sees it."""

    value: Any
    group: Group
    adam: Adam
    state: dict[str, Any]  # By kind.

    def zeros(self, kind: str, size: int) -> Any:
        """A new part of the state: an array on the CPU, and a tensor on a GPU."""
        self.state[kind] = aligned_zeros(size) if self.value.is_cpu else self.value.new_zeros(size)
        return self.state[kind]


class Optimiser:
    def __init__(self, module: nn.Module, adam: Sequence[float] = ()) -> None:
        self._adam, groups = Adam(*adam), groups_of(module)
        self._slots = {name: _Slot(module.get_parameter(name), group, self._adam, {}) for name, group in groups.items()}
        self._updates = {name: _RULES[slot.group.rule](slot) for name, slot in self._slots.items()}
        self._resizable = {name: slot for name, slot in self._slots.items() if isinstance(slot.value, Rows)}
        for slot in self._resizable.values():
            slot.value.origins = None

    @property
    def state(self) -> dict[str, np.ndarray | Tensor]:
        self._follow_rows()
        return {f"{kind}.{name}": array for name, slot in self._slots.items() for kind, array in slot.state.items()}

    def step(self, count: int, learning_rate: Callable[[str], float]) -> None:
        """Take step number `count`, from 1, and clear the gradients."""
        self._follow_rows()
        for name, update in self._updates.items():
            update(count, learning_rate(name) * math.sqrt(1 - self._adam.beta_2**count))

    def release(self) -> None:
        """Leave the parameters as ordinary tensors."""
        for update in self._updates.values():
            if isinstance(update, _SparseUpdate):
                update.release()

    def _follow_rows(self) -> None:
        """Give new rows the state of those that they came from. From zero, their first steps would be far too long."""
        for name, slot in self._resizable.items():
            if (rows := slot.value).origins is not None:
                before = dict(slot.state)
                self._updates[name] = _RULES[slot.group.rule](slot)
                for kind, old in before.items():
                    new = torch.as_tensor(slot.state[kind]).view(len(rows), -1)
                    new[:] = torch.as_tensor(old).view(-1, new.shape[1])[rows.origins]
                    new *= rows.calm ** (2 if kind == "square" else 1)
                rows.origins = None


def _adam_rule(slot: _Slot) -> Update:
    moments = (slot.zeros(kind, slot.value.numel()) for kind in ("mean", "square"))
    return partial(_adam_update if slot.value.is_cpu else _gpu_adam, slot.adam, slot.value, *moments)


def _soap_rule(slot: _Slot) -> Update:
    """A GPU's steps are bound by launches, so it takes Adam's, and leaves the bases as they are."""
    soap = Soap.new(*slot.value.shape)
    slot.state.update(soap._asdict())
    if not slot.value.is_cpu:
        return _adam_rule(slot)
    moments = (slot.zeros(kind, slot.value.numel()).reshape(slot.value.shape) for kind in ("mean", "square"))
    return partial(_soap_update, slot.adam, slot.value, soap, *moments)


def _table_rule(slot: _Slot) -> Update:
    squares = slot.zeros("square", slot.value.numel() // FEATURES)
    if slot.value.is_cpu:
        return _TableUpdate(slot.adam, slot.group, squares)
    return partial(_dense_table_update, slot.adam, slot.group, squares)


def _rows_rule(slot: _Slot) -> Update:
    squares = slot.zeros("square", len(slot.value))
    if slot.value.is_cpu:
        return _RowUpdate(slot.adam, slot.value, squares)
    return partial(_gpu_rmsprop, slot.adam, slot.value, squares, 0)


_RULES = {"adam": _adam_rule, "soap": _soap_rule, "table": _table_rule, "rows": _rows_rule}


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


def _dense_table_update(choice: Adam, group: Group, squares: Tensor, count: int, rate: float) -> None:
    if (gradient := group.grid.table.grad) is not None:
        for level, span in enumerate(group.grid.spans):
            _smooth(group, count, level, gradient[span])
    _gpu_rmsprop(choice, group.grid.table, squares, group.decay, count, rate)


def _smooth(group: Group, count: int, level: int, gradient: np.ndarray | Tensor) -> None:
    """The axes take turns, which costs a third as much as all at once."""
    if group.variation:
        group.grid.add_variation_gradient(level, count % 3, group.variation, gradient)


class _SparseUpdate:
    """While it lives, backward passes leave their gradient in the parameter's `pending` list, not in a dense `grad`."""

    def release(self) -> None:
        raise NotImplementedError


class _TableUpdate(_SparseUpdate):
    """Builds a table's gradient one level at a time and uses it at once, so that it never leaves the cache."""

    def __init__(self, choice: Adam, group: Group, squares: np.ndarray) -> None:
        self._choice, self._group, grid = choice, group, group.grid
        self._grid, self._squares = grid, squares
        self._scratch = Pool(lambda: aligned_zeros(max(span.stop - span.start for span in grid.spans)))
        grid.pending = []
        if group.half and HAS_FLOAT16:
            grid.keep_as(torch.float16)

    def release(self) -> None:
        self._grid.pending = None
        self._grid.keep_as(torch.float32)

    def __call__(self, count: int, rate: float) -> None:
        grid, descent = self._grid, self._choice.descent(rate, self._group.decay)
        pending, grid.pending = in_fixed_order(grid.pending or []), []
        if grid.table.grad is None and thread_count() <= len(grid.spans):
            in_parallel(partial(self._update_level, pending, descent, count), reversed(range(len(grid.spans))))
        else:  # The loss used the table directly, or there are more threads than levels.
            gradient = gradient_array(grid.table)
            grid.scatter(gradient, pending)
            in_parallel(lambda at: _smooth(self._group, count, at, gradient[grid.spans[at]]), range(len(grid.spans)))
            over_spans(lambda span: self._update(span, gradient[span], descent), len(gradient), TABLE_LANES)

    def _update_level(self, pending: list[PartialGradient], descent: Descent, count: int, level: int) -> None:
        with self._scratch.borrowed() as gradient:
            self._grid.scatter_level(level, gradient, pending)
            _smooth(self._group, count, level, gradient)
            self._update(self._grid.spans[level], gradient, descent)

    def _update(self, span: slice, gradient: np.ndarray, descent: Descent) -> None:
        table_rmsprop(self._grid.array()[span], gradient, self._squares[span.start // FEATURES :], descent)


class _RowUpdate(_SparseUpdate):
    """Steps only the rows that got a gradient. Each thread owns a run of rows, so nothing needs atomics."""

    def __init__(self, choice: Adam, rows: Rows, squares: np.ndarray) -> None:
        self._choice, self._rows, self._squares = choice, rows, squares
        self._gradient = aligned_zeros(*rows.shape)
        rows.pending = rows.pending or []

    def release(self) -> None:
        self._rows.pending = None

    def __call__(self, count: int, rate: float) -> None:
        rows, descent = self._rows, self._choice.descent(rate)
        values, pending = rows.detach().numpy(), [[part.numpy() for part in sparse] for sparse in rows.take_gradients()]
        gradient = self._gradient if rows.grad is None else rows.grad.numpy()  # The loss may use the rows directly.

        def update(span: slice) -> None:
            touched = np.full(span.stop - span.start, rows.grad is not None)
            for sparse in pending:
                scatter_rows(gradient[span], touched, span.start, *sparse)
            row_rmsprop(values[span], gradient[span], self._squares[span], np.flatnonzero(touched), descent)

        over_spans(update, len(rows))
