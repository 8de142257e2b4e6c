"""Masked voxel grids."""

from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fda_lib.core.arrays import Bools, Floats
from fda_lib.domains.base import Domain


class MaskedVolume(Domain):
    """A voxel mask: the domain of a response's ``voxel`` dimension, ordered as ``image[mask]``.

    Parameters
    ----------
    mask : array-like of shape (n_i, n_j, n_k)
        True or nonzero at the included voxels. NaN excludes a voxel.
    affine : array-like of shape (4, 4)
        The transformation from voxel indices to millimetres.
    space_codes : tuple of two int, default (2, 0)
        The sform and qform codes of the mask's NIfTI header, copied to output images.
    qform : array-like of shape (4, 4), optional
        The header's qform, if it differs from ``affine``.

    Examples
    --------
    >>> fda.MaskedVolume(np.ones((2, 1, 1)), np.diag([2.0, 2.0, 2.0, 1.0])).weights.round(6)
    array([8., 8.])
    """

    dim, dimension = "voxel", 3

    def __init__(
        self,
        mask: ArrayLike,
        affine: ArrayLike,
        *,
        space_codes: tuple[int, int] = (2, 0),
        qform: ArrayLike | None = None,
    ) -> None:
        self.mask: Bools = np.nan_to_num(mask) != 0
        self.affine: Floats = np.array(affine, dtype=np.float64)
        self.space_codes = int(space_codes[0]), int(space_codes[1])
        self.qform: Floats = np.array(affine if qform is None else qform, dtype=np.float64)
        if self.mask.ndim != 3 or not self.mask.any():
            raise ValueError(
                "mask must be a 3-D array with at least one nonzero voxel; got shape "
                f"{self.mask.shape} with {np.count_nonzero(self.mask)} nonzero."
            )
        if self.affine.shape != (4, 4) or not 0 < abs(np.linalg.det(self.affine)) < np.inf:
            raise ValueError(f"affine must be an invertible 4 × 4 array; got {self.affine}.")
        self.mask.flags.writeable = self.affine.flags.writeable = self.qform.flags.writeable = False

    def __repr__(self) -> str:
        return f"MaskedVolume({self.shape[0]} voxels of {self.mask.shape})"

    def __deepcopy__(self, memo: dict[int, Any]) -> MaskedVolume:
        return self  # immutable, so clones of an estimator share the cached properties

    @property
    def shape(self) -> tuple[int]:
        """The tuple ``(n_voxels,)``, counting the voxels in the mask."""
        return (int(np.count_nonzero(self.mask)),)

    @property
    def coords(self) -> dict[str, Any]:
        """The xarray coordinates of a response, with ``x``, ``y`` and ``z`` in millimetres."""
        positions = self.affine[:3, :3] @ np.nonzero(self.mask) + self.affine[:3, 3:]
        axes = {name: (self.dim, values) for name, values in zip("xyz", positions, strict=True)}
        return {self.dim: np.arange(positions.shape[1]), **axes}

    @property
    def weights(self) -> Floats:
        """The ``(voxel,)`` volumes, in cubic millimetres."""
        return np.full(self.shape, abs(np.linalg.det(self.affine[:3, :3])))

    def to_image(self, values: ArrayLike, outside: float = np.nan) -> Floats:
        """Scatter voxel values into an array with the shape of the mask.

        Parameters
        ----------
        values : array-like of shape (n_voxels, ...)
            One value, or one array of values, for each voxel in the mask.
        outside : float, default=nan
            The fill value outside the mask.

        Returns
        -------
        ndarray of shape (n_i, n_j, n_k, ...)
            The floating-point image, with ``image[mask]`` equal to ``values``.

        Examples
        --------
        >>> fda.MaskedVolume([[[1, 0, 1]]], np.eye(4)).to_image([5, 7])
        array([[[ 5., nan,  7.]]])
        """
        values = np.asarray(values)
        image = np.full((*self.mask.shape, *values.shape[1:]), outside, np.result_type(values, 1.0))
        image[self.mask] = values
        return image

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        """The symmetric boolean ``(voxel, voxel)`` matrix of 26-connectivity."""
        return self.laplacian_weights.astype(bool)

    @cached_property
    def laplacian_weights(self) -> sparse.csr_array:
        """The ``(voxel, voxel)`` Laplacian edge weights, positive for all 26 neighbours.

        A white-matter skeleton is connected only if diagonal neighbours are included.
        """
        voxel_sizes = np.linalg.norm(self.affine[:3, :3], axis=0)
        voxel_indices = np.argwhere(self.mask) + 1
        index_image = np.full(np.add(self.mask.shape, 2), -1, np.int32)
        index_image[tuple(voxel_indices.T)] = np.arange(len(voxel_indices))
        # On a full grid, these weights give equal diffusivity along each axis, in millimetres.
        diagonal_weight = 1 / (12 * voxel_sizes.max() ** 2)
        edges, weights, diffusivity = [], [], np.zeros(len(voxel_indices))
        for offset in np.array([step for step in product((-1, 0, 1), repeat=3) if any(step)]):
            neighbour_indices = index_image[tuple((voxel_indices + offset).T)]
            (sources,) = np.nonzero(neighbour_indices >= 0)
            squared_distance = (offset**2) @ voxel_sizes**2
            is_axial = np.abs(offset).sum() == 1
            weight = 1 / squared_distance - 8 * diagonal_weight if is_axial else diagonal_weight
            edges.append((sources, neighbour_indices[sources]))
            weights.append(np.full(len(sources), weight))
            diffusivity[sources] += weight * squared_distance / 6
        # Compensate for the lower diffusivity of voxels in thin structures, with few neighbours.
        i, j = np.hstack(edges)
        normalizer = (diffusivity[i] * diffusivity[j]) ** 0.25
        normalized_weights = np.concatenate(weights) * self.weights[0] / normalizer
        return sparse.csr_array((normalized_weights, (i, j)), shape=self.shape * 2)
