"""Triangle meshes."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fda_lib.core.arrays import Floats, Ints
from fda_lib.domains.base import Domain, build_adjacency

# The bound on absolute cotangents, which are unbounded in a degenerate triangle. Heuristic: it
# corresponds to an angle of about 6 degrees.
MAX_COTANGENT = 10.0
# The lower bound on 2 × triangle area. It avoids 0 / 0, and affects only zero-area triangles.
MIN_DOUBLED_AREA = 1e-100


class Mesh(Domain):
    """A triangle mesh: the domain of a response's ``vertex`` dimension.

    Parameters
    ----------
    vertices : array-like of shape (n_vertices, 3) or (n_vertices, 2)
        Vertex positions, usually in millimetres.
    faces : array-like of shape (n_faces, 3)
        Zero-based vertex indices of each triangle.

    Examples
    --------
    >>> fda.Mesh([[0, 0, 0], [3, 0, 0], [0, 2, 0]], [[0, 1, 2]]).weights
    array([1., 1., 1.])
    """

    dim, dimension = "vertex", 2

    def __init__(self, vertices: ArrayLike, faces: ArrayLike) -> None:
        points, indices = np.array(vertices, dtype=np.float64), np.asarray(faces)
        if points.shape[1:] not in ((2,), (3,)) or indices.shape[1:] != (3,) or not len(indices):
            raise ValueError(
                "vertices must have shape (n_vertices, 3) and faces shape (n_faces, 3); "
                f"got {points.shape} and {indices.shape}."
            )
        if len(nonfinite_indices := np.flatnonzero(~np.isfinite(points).all(axis=1))):
            raise ValueError(
                f"vertices must be finite; got {points[nonfinite_indices[0]]} "
                f"at index {nonfinite_indices[0]}."
            )
        if (indices % 1).any() or indices.min() < 0 or indices.max() >= len(points):
            raise ValueError(
                f"faces must contain integer vertex indices from 0 to {len(points) - 1}; got "
                f"values from {indices.min()} to {indices.max()}. If they are one-based, "
                "subtract 1."
            )
        self.vertices: Floats = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
        self.faces: Ints = indices.astype(np.int64)
        self.vertices.flags.writeable = self.faces.flags.writeable = False

    @classmethod
    def join(cls, *meshes: Mesh) -> Mesh:
        """Concatenate meshes, such as two hemispheres, into one disconnected mesh.

        Parameters
        ----------
        *meshes : Mesh
            The meshes, in the order of the response's ``vertex`` dimension.

        Returns
        -------
        Mesh
            The concatenated vertices and faces. No edge connects two of the inputs.

        Examples
        --------
        >>> triangle = fda.Mesh(np.eye(3), [[0, 1, 2]])
        >>> fda.Mesh.join(triangle, triangle).connected_components.tolist()
        [0, 0, 0, 1, 1, 1]
        """
        offsets = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes[:-1])])
        faces = [mesh.faces + offset for mesh, offset in zip(meshes, offsets, strict=True)]
        return cls(np.vstack([mesh.vertices for mesh in meshes]), np.vstack(faces))

    def __repr__(self) -> str:
        return f"Mesh({len(self.vertices)} vertices, {len(self.faces)} faces)"

    def __deepcopy__(self, memo: dict[int, Any]) -> Mesh:
        return self  # immutable, so clones of an estimator share the cached properties

    @property
    def shape(self) -> tuple[int]:
        """The tuple ``(n_vertices,)``."""
        return (len(self.vertices),)

    @property
    def coords(self) -> dict[str, Any]:
        """The xarray coordinates of a response on this mesh."""
        return {self.dim: np.arange(len(self.vertices))}

    @cached_property
    def weights(self) -> Floats:
        """The ``(vertex,)`` barycentric areas: a third of the area of each incident triangle."""
        a, b, c = self.vertices[self.faces.T]
        areas = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
        return np.bincount(self.faces.ravel(), np.repeat(areas / 3, 3), len(self.vertices)) * 1.0

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        """The symmetric boolean ``(vertex, vertex)`` matrix of all triangle edges."""
        edges = np.stack([self.faces.ravel(), np.roll(self.faces, 1, axis=1).ravel()])
        return build_adjacency(edges, len(self.vertices))

    @cached_property
    def laplacian_weights(self) -> sparse.csr_array:
        """The ``(vertex, vertex)`` edge weights of the cotangent Laplacian.

        See Pinkall and Polthier (1993), "Computing discrete minimal surfaces and their
        conjugates". Negative weights are set to 0, so some edges of ``adjacency`` have no weight.
        """
        triangles = self.vertices[self.faces]
        next_edges = np.roll(triangles, -1, axis=1) - triangles
        previous_edges = np.roll(triangles, 1, axis=1) - triangles
        doubled_areas = np.linalg.norm(np.cross(next_edges, previous_edges), axis=2)
        dot_products = (next_edges * previous_edges).sum(axis=2)
        cotangents = dot_products / np.maximum(doubled_areas, MIN_DOUBLED_AREA)
        half_cotangents = cotangents.clip(-MAX_COTANGENT, MAX_COTANGENT).ravel() / 2
        i, j = np.roll(self.faces, -1, axis=1).ravel(), np.roll(self.faces, 1, axis=1).ravel()
        weights = sparse.csr_array((half_cotangents * (i != j), (i, j)), shape=self.shape * 2)
        return (weights + weights.T).maximum(0)
