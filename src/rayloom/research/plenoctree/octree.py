"""The shape of a sparse octree: a byte for each inner node, whose bits say which of its octants hold anything.

Nodes are numbered level by level, and within a level in the order of their parents' bits. So the bytes need no
pointers, and no choice of them makes a cycle. The leaves that hold anything are the set bits of the last level.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

OCTANTS = np.indices((2, 2, 2), np.int16).reshape(3, 8).T


@dataclass(frozen=True, eq=False)
class Octree:
    levels: tuple[np.ndarray, ...]  # uint8. The first is the root alone.

    @classmethod
    def of(cls, places: np.ndarray, depth: int) -> Self:
        """The tree with a leaf at each of the whole-numbered `places` (n, 3), in a cube of 2^depth a side."""
        paths = sum(((places >> bit) & 1) @ np.array([4, 2, 1]) << 3 * bit for bit in range(depth))
        levels: list[np.ndarray] = []
        for _ in range(depth):
            (paths, parents), octants = np.unique(paths >> 3, return_inverse=True), paths & 7
            levels.insert(0, np.zeros(len(paths), np.uint8))
            np.bitwise_or.at(levels[0], parents, np.uint8(128) >> octants.astype(np.uint8))
        return cls(tuple(levels))

    @classmethod
    def from_bytes(cls, nodes: np.ndarray, depth: int) -> Self:
        edges = [0, 1]
        for _ in range(depth - 1):
            edges.append(edges[-1] + _count(nodes[edges[-2] : edges[-1]]))
        if edges[-1] != len(nodes) or not nodes.all():
            raise ValueError("its nodes do not make a tree")
        return cls(tuple(np.split(nodes, edges[1:-1])))

    def to_bytes(self) -> np.ndarray:
        return np.concatenate(self.levels)

    @property
    def depth(self) -> int:
        return len(self.levels)

    def __len__(self) -> int:
        """The leaves that hold anything."""
        return _count(self.levels[-1])

    def split(self) -> "Octree":
        """Each leaf cut in eight."""
        return Octree((*self.levels, np.full(len(self), 255, np.uint8)))

    def keeping(self, kept: np.ndarray) -> "Octree":
        """Only the leaves that `kept` marks, in their order. Nodes that are left with none become empty leaves."""
        levels: list[np.ndarray] = []
        for level in reversed(self.levels):
            bits = filled_octants(level)
            bits[bits.copy()] = kept
            kept = (level := np.packbits(bits.ravel())) > 0
            levels.insert(0, level[kept])
        return Octree(tuple(levels))

    def places(self, depth: int | None = None) -> np.ndarray:
        """(n, 3) int16: where the leaves lie, or the nodes at a lesser `depth`, counted in their own size."""
        places = np.zeros((1, 3), np.int16)
        for level in self.levels[:depth]:
            places = (2 * places[:, None] + OCTANTS).reshape(-1, 3).compress(filled_octants(level).ravel(), 0)
        return places

    def children(self) -> np.ndarray:
        """As `research/plenoctree/kernels/octree.py` takes them."""
        bits = filled_octants(self.to_bytes())
        children = np.zeros((len(bits) + 1, 8), np.int32)
        children[1:][bits] = np.concatenate([np.arange(2, len(bits) + 1), np.arange(1, len(self) + 1)])
        return children


def filled_octants(nodes: np.ndarray) -> np.ndarray:
    """(nodes, 8) bool."""
    return np.unpackbits(nodes).view(bool).reshape(-1, 8)


def _count(nodes: np.ndarray) -> int:
    return int(np.bitwise_count(nodes).sum())
