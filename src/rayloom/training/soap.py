"""SOAP (Vyas et al. 2024): Adam, in the bases in which a matrix's gradient is uncorrelated.

A tiny network's inputs are far from independent, so Adam by itself crawls along their rarer mixtures. At these sizes
finding the bases costs next to nothing.
"""

from typing import NamedTuple, Self

import numpy as np

from rayloom.kernels.descent import Descent

_TURN_EVERY = 20  # Steps.


class Soap(NamedTuple):
    """What is kept for one matrix, besides Adam's moments."""

    row_covariance: np.ndarray
    column_covariance: np.ndarray
    row_basis: np.ndarray
    column_basis: np.ndarray

    @classmethod
    def new(cls, rows: int, columns: int) -> Self:
        across, down = np.eye(rows, dtype=np.float32), np.eye(columns, dtype=np.float32)
        return cls(0 * across, 0 * down, across, down)

    @np.errstate(over="ignore", invalid="ignore")  # Training that diverges says so itself.
    def move(
        self, gradient: np.ndarray, means: np.ndarray, squares: np.ndarray, step: Descent, count: int
    ) -> np.ndarray:
        """Update the moments, of which `squares` lie in the bases, and return what step number `count` subtracts."""
        rows, columns, left, right = self
        rows += step.forget_square * (gradient @ gradient.T - rows)
        columns += step.forget_square * (gradient.T @ gradient - columns)
        if count % _TURN_EVERY == 1 and np.isfinite(rows).all() and np.isfinite(columns).all():
            new_left, new_right = np.linalg.eigh(rows)[1], np.linalg.eigh(columns)[1]
            squares[:] = np.square(new_left.T @ left) @ squares @ np.square(right.T @ new_right)
            left[:], right[:] = new_left, new_right
        means += step.forget_mean * (gradient - means)
        squares += step.forget_square * (np.square(left.T @ gradient @ right) - squares)
        noise = step.epsilon + 1e-6 * np.sqrt(squares.max())  # Rounding is all there is in an unused direction.
        return step.rate * (left @ ((left.T @ means @ right) / (np.sqrt(squares) + noise)) @ right.T)
