"""Bare triangles: measuring, cleaning and simplifying them."""

from typing import NamedTuple

import fast_simplification
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rayloom.meshing.kernels import NONE


class Surface(NamedTuple):
    vertices: np.ndarray  # (vertices, 3)
    faces: np.ndarray  # (faces, 3), anticlockwise from outside.

    def area_vectors(self) -> np.ndarray:
        """Each face's normal times its area."""
        a, b, c = (self.vertices[corner] for corner in self.faces.T)
        return np.cross(b - a, c - a) / 2

    def vertex_normals(self) -> np.ndarray:
        areas, count = self.area_vectors(), len(self.vertices)
        return normalised(np.column_stack([np.bincount(self.faces.ravel(), part.repeat(3), count) for part in areas.T]))

    def neighbours(self) -> np.ndarray:
        """(faces, 3): a face across each edge, or `NONE`."""
        starts, ends = self.faces.ravel().astype(np.int64), np.roll(self.faces, -1, 1).ravel().astype(np.int64)
        edges, reversed_edges = starts * len(self.vertices) + ends, ends * len(self.vertices) + starts
        order = edges.argsort()
        twins = order.take(np.searchsorted(edges[order], reversed_edges), mode="clip")
        return np.where(edges[twins] == reversed_edges, twins // 3, NONE).reshape(-1, 3)

    def only(self, kept: np.ndarray) -> "Surface":
        """These faces, and the vertices that they use."""
        faces, used = self.faces[kept], np.zeros(len(self.vertices), bool)
        used[faces] = True
        return Surface(self.vertices[used], (used.cumsum(dtype=np.int32) - 1)[faces])

    def without_specks(self, share: float) -> "Surface":
        """Without the pieces that have less than this share of the largest one's faces."""
        a, b, c = self.faces.T
        links = coo_array((np.ones(2 * len(a), bool), (np.tile(a, 2), np.append(b, c))), (len(self.vertices),) * 2)
        pieces = connected_components(links, directed=False)[1][a]
        sizes = np.bincount(pieces)
        return self.only(sizes[pieces] >= share * sizes.max())

    def simplified(self, faces: int) -> "Surface":
        """By quadric edge collapses (Garland and Heckbert 1997)."""
        surface = self
        if len(self.faces) > faces:
            surface = Surface(*fast_simplification.simplify(self.vertices, self.faces, target_count=faces))
        _, same, counts = np.unique(np.sort(surface.faces), axis=0, return_inverse=True, return_counts=True)
        flaps = counts[same] > 1  # Collapses can fold two faces back to back.
        return surface.only(~flaps & surface.area_vectors().any(axis=1))


def normalised(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors. Those of no length point along z."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.where(lengths > 1e-12, vectors / np.maximum(lengths, 1e-12), (0, 0, 1))
