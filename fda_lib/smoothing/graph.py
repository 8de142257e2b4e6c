"""Kernel ridge regression on a mesh or in a mask, with the kernel a function of the Laplacian.

The kernel follows Borovitskiy et al. (2020), "Matérn Gaussian processes on Riemannian manifolds".
It is applied by a Chebyshev approximation, with sparse products only, as in Hammond, Vandergheynst
and Gribonval (2011), "Wavelets on graphs via spectral graph theory". The spectrum is not truncated,
so focal effects are preserved. Disconnected components are smoothed independently.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from scipy import fft, sparse, special
from scipy.sparse.csgraph import reverse_cuthill_mckee

from fda_lib.core.arrays import Floats, Ints
from fda_lib.core.parallel import map_threads
from fda_lib.smoothing.chebyshev import (
    SIMD_WIDTH,
    compute_chebyshev_moments,
    evaluate_chebyshev_series,
)
from fda_lib.smoothing.selection import Spectrum

# Maps (length scale² × Laplacian eigenvalue, dimension) to the unnormalised kernel eigenvalue.
type SpectralDensity = Callable[[Floats, int], Floats]

# The maximum Chebyshev truncation error, relative to the maximum gain. Heuristic: negligible
# compared with sampling error.
POLYNOMIAL_TOLERANCE = 3e-3
# The upper bound on Laplacian eigenvalue × spacing², which is otherwise unbounded for sliver
# triangles. Heuristic: its maximum is 7 on a uniform mesh, and the polynomial degree is
# proportional to its square root.
MAX_SCALED_EIGENVALUE = 24.0
# The minimum mass of a location, relative to spacing ** dimension. Any small positive value avoids
# division by zero at isolated vertices.
MIN_RELATIVE_MASS = 1e-3
# The gain is sampled at MIN_NODES Chebyshev nodes, plus NODES_PER_UNIT for each unit of length
# scale × sqrt(largest eigenvalue), and the largest kernel eigenvalue at N_SEARCH_NODES. Heuristic.
MIN_NODES, NODES_PER_UNIT, N_SEARCH_NODES = 64, 32, 4096
# compute_spectra finds the polynomial degree of the gain at RELATIVE_RIDGES × the largest kernel
# eigenvalue, and computes MOMENT_FRACTION × degree + EXTRA_STEPS sparse products, each giving two
# moments. Heuristic.
RELATIVE_RIDGES, MOMENT_FRACTION, EXTRA_STEPS = (1, 1e-3), Fraction(2, 3), 8
# The mass-weighted quantile of the cell measures that defines the spacing. Heuristic.
SPACING_QUANTILE = 0.25


class GraphSmoother:
    """A smoother that minimises ``sum(weights * (map - fit)**2) + ridge * rkhs_norm(fit)**2``.

    ``cell_measures`` is the area or volume of each location. ``weights`` multiplies it in the loss,
    and ranges from 0 (missing) to 1.
    """

    def __init__(
        self,
        density: SpectralDensity,
        length_scales: Floats,
        laplacian_weights: sparse.csr_array,
        cell_measures: Floats,
        dimension: int,
        weights: Floats,
    ) -> None:
        # Reduce the matrix bandwidth, for memory locality in the sparse products.
        ordering = reverse_cuthill_mckee(laplacian_weights, symmetric_mode=True)
        self._observed_indices = ordering[weights[ordering] > 0]
        self.length_scales, self.size = length_scales, len(self._observed_indices)
        self._density, self._dimension = density, dimension
        laplacian_weights = laplacian_weights[self._observed_indices][:, self._observed_indices]
        degrees, spacing = laplacian_weights.sum(axis=1), estimate_spacing(cell_measures, dimension)
        mass = np.maximum(
            (cell_measures * weights)[self._observed_indices],
            2 * degrees * spacing**2 / MAX_SCALED_EIGENVALUE,
        )
        mass = np.maximum(mass, MIN_RELATIVE_MASS * spacing**dimension)
        self._max_eigenvalue = max(float((2 * degrees / mass).max()), 1 / spacing**2)
        self._sqrt_mass = np.sqrt(mass / mass.mean())
        self.weights: Floats = np.zeros(len(weights))
        self.weights[self._observed_indices] = self._sqrt_mass**2
        # Twice the symmetric Laplacian, after mapping its spectrum onto [-1, 1].
        scaling = sparse.diags_array(2 / np.sqrt(mass * self._max_eigenvalue))
        diagonal = sparse.diags_array(4 * degrees / (mass * self._max_eigenvalue) - 2)
        operator_matrix = sparse.csr_array(diagonal - scaling @ laplacian_weights @ scaling)
        indptr, indices = (
            operator_matrix.indptr.astype(np.uint32),
            operator_matrix.indices.astype(np.uint32),
        )
        self._operator = indptr, indices, operator_matrix.data
        # Normalise each kernel to a variance of about 1, with eigenvalues from Weyl's law.
        unit_ball_volume = np.pi ** (dimension / 2) / special.gamma(dimension / 2 + 1)
        scaled_ranks = np.arange(self.size) / (unit_ball_volume * mass.sum())
        weyl_eigenvalues = 4 * np.pi**2 * scaled_ranks ** (2 / dimension)
        self._normalizers = [
            density(scale**2 * weyl_eigenvalues, dimension).mean() for scale in length_scales
        ]

    def _compute_eigenvalues(self, scale_index: int, n_nodes: int) -> Floats:
        """Compute the kernel's eigenvalues at ``n_nodes`` Chebyshev nodes."""
        nodes = np.cos(np.pi * (np.arange(n_nodes) + 0.5) / n_nodes)
        laplacian_eigenvalues = self._max_eigenvalue * (1 + nodes) / 2
        squared_frequencies = self.length_scales[scale_index] ** 2 * laplacian_eigenvalues
        density = self._density(squared_frequencies, self._dimension)
        eigenvalues: Floats = density / self._normalizers[scale_index]
        return eigenvalues

    def _approximate_gain(self, scale_index: int, ridge: float) -> Floats:
        """Return the Chebyshev coefficients of ``eigenvalue / (eigenvalue + ridge)``."""
        n_nodes = MIN_NODES + NODES_PER_UNIT * int(
            self.length_scales[scale_index] * np.sqrt(self._max_eigenvalue)
        )
        eigenvalues = self._compute_eigenvalues(scale_index, fft.next_fast_len(n_nodes))
        gain = eigenvalues / (eigenvalues + ridge)
        coefficients: Floats = fft.dct(gain) / len(gain)
        coefficients[0] /= 2
        truncation_errors = np.cumsum(np.abs(coefficients[::-1]))[::-1]
        n_coefficients = np.count_nonzero(truncation_errors > POLYNOMIAL_TOLERANCE * gain.max())
        return coefficients[: max(n_coefficients, 1)]

    def _pack_lanes(self, maps: Sequence[Floats]) -> Floats:
        lanes = np.zeros((self.size, SIMD_WIDTH))
        for lane, values in enumerate(maps):
            lanes[:, lane] = values[self._observed_indices] * self._sqrt_mass
        return lanes

    def compute_spectra(self, maps: Sequence[Floats], n_exact: int) -> list[Spectrum]:
        last_index = len(self.length_scales) - 1
        max_kernel_eigenvalue = float(self._compute_eigenvalues(last_index, N_SEARCH_NODES).max())
        ridges = [max_kernel_eigenvalue * fraction for fraction in RELATIVE_RIDGES]
        degree = max(len(self._approximate_gain(last_index, ridge)) for ridge in ridges)
        n_steps = int(degree * MOMENT_FRACTION) + EXTRA_STEPS
        # A Rademacher probe has unit expected power in every eigenvector, so its spectrum estimates
        # the multiplicities (Hutchinson, 1989).
        probe = np.zeros(len(self.weights))
        probe[self.weights > 0] = np.random.default_rng(0).choice([-1.0, 1.0], self.size)
        probe[self._observed_indices] /= self._sqrt_mass
        maps = [*maps, probe]

        def compute_batch_moments(start: int) -> Floats:
            return compute_chebyshev_moments(
                *self._operator, self._pack_lanes(maps[start : start + SIMD_WIDTH]), n_steps
            )

        moments = np.hstack(map_threads(compute_batch_moments, range(0, len(maps), SIMD_WIDTH)))
        power = fft.dct(moments.T[: len(maps)], type=3) / (2 * n_steps)
        return [
            Spectrum(self._compute_eigenvalues(scale_index, 2 * n_steps), power[:-1], power[-1])
            for scale_index in range(len(self.length_scales))
        ]

    def smooth(self, maps: Sequence[Floats], scale_indices: Ints, ridges: Floats) -> Floats:
        polynomials = list(
            map(self._approximate_gain, scale_indices.tolist(), ridges.tolist(), strict=True)
        )
        map_order = np.argsort([-len(polynomial) for polynomial in polynomials])  # batch by degree
        smoothed_maps = np.zeros((len(maps), len(self.weights)))

        def smooth_batch(start: int) -> None:
            batch_indices = map_order[start : start + SIMD_WIDTH]
            coefficients = np.zeros((len(polynomials[batch_indices[0]]), SIMD_WIDTH))
            for lane, k in enumerate(batch_indices):
                coefficients[: len(polynomials[k]), lane] = polynomials[k]
            fits = evaluate_chebyshev_series(
                *self._operator, self._pack_lanes([maps[k] for k in batch_indices]), coefficients
            )
            for lane, k in enumerate(batch_indices):
                smoothed_maps[k, self._observed_indices] = fits[:, lane] / self._sqrt_mass

        map_threads(smooth_batch, range(0, len(maps), SIMD_WIDTH))
        return smoothed_maps


def estimate_spacing(cell_measures: Floats, dimension: int) -> float:
    """Estimate the distance between neighbouring locations, robustly to very small cells."""
    typical_measure = np.quantile(
        cell_measures, SPACING_QUANTILE, weights=cell_measures, method="inverted_cdf"
    )
    return float(typical_measure ** (1 / dimension))
