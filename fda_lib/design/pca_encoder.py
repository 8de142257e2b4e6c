"""Principal component scores of functional and scalar covariates."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Floats, compute_principal_axes
from fda_lib.core.validation import format_labels
from fda_lib.design.expression import Expression
from fda_lib.design.factors import Factor
from fda_lib.domains import Geometry
from fda_lib.inputs.covariates import select_columns
from fda_lib.inputs.layout import Layout
from fda_lib.inputs.rows import Covariates, get_row_labels

# Multiplications by the covariance matrix when only the leading components are computed. Heuristic:
# Halko, Martinsson and Tropp (2011), "Finding structure with randomness", find 1 or 2 sufficient.
N_SUBSPACE_ITERATIONS = 2


class PCAEncoder(NamedTuple):
    """Maps one covariate to centred scores whose variances sum to 1, in any units."""

    encoding: Layout | Factor
    mean: Floats
    basis: Floats

    def transform(self, name: str, covariate: Covariates) -> Floats:
        """Return the (row, component) scores of new values."""
        return (_to_matrix(self.encoding, name, covariate) - self.mean) @ self.basis


class CenteredCovariate(NamedTuple):
    """The training values of one covariate, from which its encoder is fitted."""

    encoding: Layout | Factor
    mean: Floats
    sqrt_weights: Floats
    deviations: Floats  # (row, location): from the mean, times sqrt_weights

    @classmethod
    def from_values(
        cls, name: str, covariate: Covariates, domain: Geometry | None
    ) -> CenteredCovariate:
        encoding: Layout | Factor
        if isinstance(covariate, pd.Series):
            columns = select_columns(covariate.to_frame(name), [name])
            encoding = Factor.fit(Expression(name, (name,)), columns, False)[0]
            sqrt_weights = np.ones(1)
        else:
            encoding = Layout.from_response(
                covariate, domain=domain if domain and domain.dim in covariate.dims else None
            )
            sqrt_weights = np.sqrt(encoding.weights)
        values = _to_matrix(encoding, name, covariate)
        if not (values != values[0]).any():
            raise ValueError(
                f"The covariate {name!r} must vary, but is constant. Remove it from X."
            )
        mean = values.mean(axis=0, dtype=np.float64)
        deviations = values - mean
        deviations *= sqrt_weights
        return cls(encoding, mean, sqrt_weights, deviations)

    def fit_encoder(self, n_components: int | None = None) -> tuple[PCAEncoder, Floats]:
        """Return an encoder of all components, or of the leading ones, and the training scores."""
        if n_components is None:
            basis, scores = _compute_components(self.deviations)
        else:
            subspace = _find_leading_subspace(self.deviations, n_components)
            rotation, scores = _compute_components(self.deviations @ subspace)
            basis = subspace @ rotation
        factor = np.sqrt(len(scores)) / np.linalg.norm(scores)
        basis *= factor * self.sqrt_weights[:, None]
        scores *= factor
        return PCAEncoder(self.encoding, self.mean, basis), scores


def _compute_components(deviations: Floats) -> tuple[Floats, Floats]:
    """Return the (column, component) principal axes and the (row, component) scores."""
    if deviations.shape[1] >= len(deviations):
        left_vectors, singular_values = compute_principal_axes(deviations)
        return deviations.T @ (left_vectors / singular_values), left_vectors * singular_values
    axes = compute_principal_axes(deviations.T)[0]
    scores = deviations @ axes
    signs = np.where(np.einsum("ij,ij,ij->j", scores, scores, scores) < 0, -1.0, 1.0)
    return axes * signs, scores * signs


def _find_leading_subspace(deviations: Floats, n_components: int) -> Floats:
    """Run subspace iteration from random columns, which do not depend on the order of the rows."""
    subspace = np.random.default_rng(0).standard_normal((deviations.shape[1], n_components))
    for _ in range(N_SUBSPACE_ITERATIONS):
        subspace = np.linalg.qr(deviations.T @ (deviations @ subspace)).Q
    return subspace


def split_covariates(X: Covariates) -> dict[str, Covariates]:
    """Return each covariate by name: a Series if it is a scalar, or else a DataArray."""
    labels = get_row_labels(X)
    if isinstance(X, pd.DataFrame):
        return {str(name): column for name, column in X.items() if name != "subject"}
    arrays = {"X": X} if isinstance(X, xr.DataArray) else {str(name): X[name] for name in X}
    if invalid_names := [name for name, array in arrays.items() if labels.name not in array.dims]:
        raise ValueError(
            f"Each covariate must lie along {labels.name!r}, unlike {format_labels(invalid_names)}."
        )
    return {name: array if array.ndim > 1 else array.to_series() for name, array in arrays.items()}


def _to_matrix(encoding: Layout | Factor, name: str, covariate: Covariates) -> Floats:
    if isinstance(encoding, Factor):
        return encoding.encode(select_columns(covariate.to_frame(name), [name]))
    values = np.asarray(encoding.flatten(covariate))
    if (is_incomplete := np.isnan(values).any(axis=1)).any():
        raise ValueError(
            f"The covariate {name!r} has missing values for "
            f"{format_labels(get_row_labels(covariate)[is_incomplete])}. "
            "Fill them with interpolate_na, or drop those rows with dropna and fda.align."
        )
    return values
