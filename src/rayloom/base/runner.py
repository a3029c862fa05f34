"""The one driver of the fused CPU kernels: their scratch memory, their threads, and the sum of their gradients.

A *workspace* is scratch memory that one thread uses at a time. A *piece* is a slice of a batch, which any thread may
take. All that outlasts a piece belongs to the piece, not to the thread, so no result depends on who took which.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

import numpy as np

from rayloom.base.memory import Pool, aligned_zeros
from rayloom.base.threads import fold_in_order, in_parallel, over_spans

Workspace = TypeVar("Workspace")
Buffer = TypeVar("Buffer")
Result = TypeVar("Result")
Arrays = tuple[np.ndarray, ...]
_Gradients = tuple[np.ndarray, Arrays]  # One flat array, so that one call adds it, and a view of it for each shape.


class Runner(Generic[Workspace]):
    def __init__(self, new_workspace: Callable[[], Workspace], shapes: Sequence[tuple[int, ...]] = ()) -> None:
        """`shapes` are those of the gradients that `learn` sums."""
        self._workspaces, self._shapes = Pool(new_workspace), shapes
        self._total: _Gradients | None = None
        self._spare: list[_Gradients] = []

    def call(self, work: Callable[..., Result], *arguments: object) -> Result:
        """`work(workspace, *arguments)` on this thread."""
        with self._workspaces.borrowed() as workspace:
            return work(workspace, *arguments)

    def over_pieces(self, work: Callable[[Workspace, slice], Result], pieces: Sequence[slice]) -> list[Result]:
        return in_parallel(lambda at: self.call(work, at), pieces)

    def over_rows(self, work: Callable[..., Result], arrays: Sequence[np.ndarray], multiple: int) -> list[Result]:
        """`work(workspace, *rows)` for pieces of `arrays`, each starting at a multiple of `multiple`."""
        return over_spans(lambda at: self.call(work, *(array[at] for array in arrays)), len(arrays[0]), multiple)

    def learn(
        self, work: Callable[[Workspace, Arrays, slice], Result], pieces: Sequence[slice]
    ) -> tuple[Arrays, list[Result]]:
        """`work(workspace, gradients, piece)` adds to zeros. Returns the sums over all pieces, and their results.

        The sums are overwritten by the next call.
        """
        if self._total is None:
            self._total = self._zeros()
        total, gradients = self._total
        if not pieces:
            total.fill(0)

        def learn(at: slice) -> tuple[_Gradients | None, Result]:
            if at is pieces[0]:  # Nothing is added to the total before this piece has ended.
                total.fill(0)
                return None, self.call(work, gradients, at)
            try:
                partial = self._spare.pop()
                partial[0].fill(0)
            except IndexError:
                partial = self._zeros()
            return partial, self.call(work, partial[1], at)

        def add(learnt: tuple[_Gradients | None, Result]) -> Result:
            partial, result = learnt
            if partial is not None:
                np.add(total, partial[0], out=total)
                self._spare.append(partial)
            return result

        return gradients, fold_in_order(learn, pieces, add)

    def _zeros(self) -> _Gradients:
        edges = [0, *accumulate(map(math.prod, self._shapes))]
        flat, parts = aligned_zeros(edges[-1]), zip(pairwise(edges), self._shapes, strict=True)
        return flat, tuple(flat[start:stop].reshape(shape) for (start, stop), shape in parts)


class SampleBuffer(Generic[Buffer]):
    """Rows for the samples of a step, whose number is known only once its rays have been marched."""

    def __init__(self, new_buffer: Callable[[int], Buffer]) -> None:
        self._new_buffer, self._rows = new_buffer, 0
        self._buffer = new_buffer(0)

    def filled(
        self, fill: Callable[[Buffer, dict[int, slice]], Result | None], pieces: Sequence[slice], expected: int
    ) -> Result:
        """Call `fill(buffer, rows)`, where `rows[piece.start]` are a piece's own. After a None, retry with more rows.

        Half of the rows are shared out equally, because a small piece strays further from the mean samples a ray.
        """
        needed = 3 * expected
        while True:
            if needed > self._rows:
                self._buffer, self._rows = self._new_buffer(needed), needed
            shares = [(at.stop / pieces[-1].stop + number / len(pieces)) / 2 for number, at in enumerate(pieces, 1)]
            edges = pairwise([0, *(int(share * self._rows) for share in shares)])
            rows = {at.start: slice(*edge) for at, edge in zip(pieces, edges, strict=True)}
            if (result := fill(self._buffer, rows)) is not None:
                return result
            needed = 2 * self._rows
