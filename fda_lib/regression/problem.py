"""A sample with its design matrix and the settings of the estimator."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr

from fda_lib.core.arrays import Bools, Floats, Ints
from fda_lib.core.moments import compute_checksums
from fda_lib.core.parallel import is_lazy
from fda_lib.design.matrix import Design
from fda_lib.inputs.sample import FunctionalSample
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.estimates import PointwiseEstimates
from fda_lib.pointwise.latent import Method
from fda_lib.regression.coefficients import Penalty
from fda_lib.regression.latent_model import LatentModel
from fda_lib.smoothing.kernels import Kernel
from fda_lib.smoothing.selection import SmoothingResult


@dataclass(frozen=True, eq=False, kw_only=True)
class RegressionProblem:
    """The input of a function-on-scalar fit, a test or a confidence band."""

    sample: FunctionalSample
    design: Design
    matrix: Floats  # centred: a column for each term, then the nuisance columns
    method: Method
    kernel: Kernel
    penalty: Penalty
    shrinks_nuisance: bool = True  # where values are missing; False if those columns are tested

    @property
    def n_terms(self) -> int:
        return len(self.design.terms)

    @cached_property
    def standardized(self) -> StandardizedDesign:
        n_nuisance_columns = self.matrix.shape[1] - self.n_terms if self.shrinks_nuisance else 0
        return StandardizedDesign.from_matrix(
            self.matrix, n_nuisance_columns, self.sample.subject_codes
        )

    def compute_digest(self) -> bytes:
        """Hash the inputs of the estimate, to detect a model that is already fitted."""
        values, layout = self.sample.values, self.sample.layout
        # Dask names an array by a hash of its task graph.
        content = values.name if is_lazy(values) else compute_checksums(values)  # type: ignore[attr-defined]
        periods = layout.geometry or layout.grid.periods
        digest = hashlib.sha256(repr((self.method, self.kernel, self.penalty, periods)).encode())
        weights = layout.domain.weights
        for array in (content, self.matrix, self.sample.subject_codes, layout.panels, weights):
            digest.update(np.ascontiguousarray(array).tobytes())
        return digest.digest()


class RegressionEstimate(NamedTuple):
    latent_model: LatentModel
    slopes: Floats  # (location, column), smoothed
    estimable: Bools  # (location, column)
    counts: Ints
    smoothing: SmoothingResult  # with panels along the first axis
    gcv: xr.DataArray | None
    pointwise: PointwiseEstimates | None  # an irregular design has none
