"""Tensor-product grids: the domains of curves and images."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from scipy import sparse

from fda_lib.core.arrays import Floats
from fda_lib.domains.base import Domain, build_adjacency


@dataclass(frozen=True, eq=False)
class Grid(Domain):
    """The Cartesian product of ``axes``, which may be unsorted. With no axes it has one location.

    ``periods`` has the period of each axis, or None for an axis that is not periodic.
    """

    axes: tuple[Floats, ...]
    periods: tuple[float | None, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(len(axis) for axis in self.axes)

    @property
    def weights(self) -> Floats:
        """The ``(location,)`` cell lengths, areas or volumes."""
        cell_widths = map(_compute_cell_widths, self.axes, self.periods, strict=True)
        return reduce(np.multiply.outer, cell_widths, np.ones(1)).ravel()

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        """The adjacency of consecutive coordinates along each axis. Periodic axes wrap around."""
        indices = np.arange(math.prod(self.shape)).reshape(self.shape)
        edges = [np.empty((2, 0), np.intp)]
        for k, (axis, period) in enumerate(zip(self.axes, self.periods, strict=True)):
            sort_order = np.argsort(axis)
            path = sort_order if period is None else np.r_[sort_order, sort_order[:1]]
            sources, targets = indices.take(path[:-1], k), indices.take(path[1:], k)
            edges.append(np.stack([sources.ravel(), targets.ravel()]))
        return build_adjacency(np.hstack(edges), indices.size)


def _compute_cell_widths(axis: Floats, period: float | None) -> Floats:
    if len(axis) == 1:
        return np.ones(1)
    sort_order = np.argsort(axis)
    spacings = np.diff(axis[sort_order])
    # A boundary cell repeats the adjacent spacing, so a uniform grid has equal weights.
    first_spacing, last_spacing = (
        spacings[[0, -1]] if period is None else [period - np.ptp(axis)] * 2
    )
    cell_widths = np.empty(len(axis))
    cell_widths[sort_order] = (np.r_[first_spacing, spacings] + np.r_[spacings, last_spacing]) / 2
    return cell_widths
