"""Regression of curves on curves."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr

from fda_lib.core.arrays import Floats, Ints, build_membership_matrix, compute_principal_axes
from fda_lib.core.validation import check_choice, format_labels
from fda_lib.design.pca_encoder import CenteredCovariate, PCAEncoder, split_covariates
from fda_lib.domains import Geometry
from fda_lib.inputs.layout import Layout, Names
from fda_lib.inputs.rows import Covariates, take_rows
from fda_lib.inputs.sample import FunctionalSample, check_gridded
from fda_lib.marginals.marginal import IdentityMarginal
from fda_lib.regression.disclosure import find_leverage_disclosure, find_subspace_disclosure
from fda_lib.regression.held_out import HeldOutBlocks, select_radius
from fda_lib.regression.imputation import impute_missing
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.model import BaseRegression
from fda_lib.regression.operators import (
    FittedOperator,
    RandomFourierFeatures,
    fit_ridge_operator,
    fit_truncated_operator,
    sketch_responses,
)
from fda_lib.regression.ridge import fit_log_scale
from fda_lib.regression.screening import estimate_error_reduction

MIN_CURVES = 5
# A covariate with over MAX_FULL_RANK rows and locations is reduced to N_LEADING_COMPONENTS, unless
# the others would remove MIN_ERROR_REDUCTION of the error. Heuristic: below MAX_FULL_RANK, all
# components cost little more than the leading ones and the check.
MAX_FULL_RANK, N_LEADING_COMPONENTS, MIN_ERROR_REDUCTION = 1024, 256, 0.002


class HeldOutResiduals(NamedTuple):
    """The residual curves of the observed rows, in the order of their subjects or times."""

    row_indices: Ints
    residuals: Floats  # NaN where missing
    scales: Floats  # (row, 1): the relative scale, also held out
    blocks: HeldOutBlocks


class FunctionalDesign(NamedTuple):
    """The principal component scores of each covariate, and the features made from them."""

    encoders: dict[str, PCAEncoder]
    features: RandomFourierFeatures

    def transform(self, X: Covariates, warn: bool = True) -> Floats:
        covariates = split_covariates(X)
        if missing := [name for name in self.encoders if name not in covariates]:
            raise ValueError(
                f"X must have the fitted covariates, but lacks {format_labels(missing)} and has "
                f"{format_labels(covariates)}. Give it the form that it had in the fit."
            )
        scores = [
            encoder.transform(name, covariates[name]) for name, encoder in self.encoders.items()
        ]
        return self.features(np.hstack(scores) if len(scores) > 1 else scores[0])


class FunctionOnFunction(BaseRegression):
    r"""Regress curves on curves and scalars: :math:`Y = \mu + \varrho X + \varepsilon`.

    ``X`` is a DataArray of curves, or a Dataset of several curves and scalars. Each covariate is
    scaled to unit variance, so their units do not matter. :func:`lagged` builds it for a series.

    Parameters
    ----------
    operator : {"ridge", "truncated"}
        ``"ridge"`` shrinks every principal component, by a penalty of least held-out error.
        Of a covariate with over 1,024 rows and locations it keeps the leading 256, if the others
        would not lower that error. The cost is then linear in the rows and in the locations.
        ``"truncated"`` is the estimator of Hörmann, Kuenzer and Rice.
    n_components : int, optional
        The rank of the truncated operator. By default it keeps each eigenvalue that is at least
        the first over :math:`5 n^{0.45}`.
    nonlinear : bool
        Let the ridge operator add a smooth nonlinear part, if that lowers its error.
    domain : Mesh or MaskedVolume, optional
        The geometry of a ``vertex`` or ``voxel`` dimension.
    panels : str or sequence of str, optional
        Numeric dimensions that are not smoothed along.

    References
    ----------
    Hörmann, Kuenzer and Rice (2022), Electronic Journal of Statistics 16, 5751-5778.

    Examples
    --------
    >>> X, Y = fda.lagged(fda.simulate.far_series(n=100, random_state=0).Y)
    >>> fda.FunctionOnFunction().fit(X, Y).predict(X).dims
    ('time', 's')
    """

    def __init__(
        self,
        operator: Literal["ridge", "truncated"] = "ridge",
        *,
        n_components: int | None = None,
        nonlinear: bool = True,
        domain: Geometry | None = None,
        panels: Names = None,
    ) -> None:
        self.operator = operator
        self.n_components = n_components
        self.nonlinear = nonlinear
        self.domain = domain
        self.panels = panels

    def _build_layout(self, Y: xr.DataArray) -> Layout:
        return Layout.from_response(Y, self.panels, self.domain)

    def _fit_sample(self, sample: FunctionalSample) -> HeldOutResiduals:
        check_gridded(sample)
        check_choice("operator", self.operator, ["ridge", "truncated"])
        rank = self.n_components
        if rank is not None and not (
            self.operator == "truncated" and isinstance(rank, Integral) and rank > 0
        ):
            raise ValueError(
                f"n_components must be a positive integer, and needs operator='truncated', "
                f"but they are {rank!r} and {self.operator!r}."
            )
        values = np.asarray(sample.values)
        is_observed = ~np.isnan(values)
        rows = np.flatnonzero(is_observed.any(axis=1))
        rows = rows[np.argsort(sample.subject_codes[rows], kind="stable")]
        subject_codes = sample.subject_codes[rows]
        covariates = split_covariates(take_rows(sample.X, rows))
        if (n_subjects := len(np.unique(subject_codes))) < MIN_CURVES or not covariates:
            raise ValueError(
                f"A fit needs a covariate and observed curves of {MIN_CURVES} subjects or times, "
                f"but there are {len(covariates)} and {n_subjects}. To model one person's scans, "
                "give X and Y a 'time' dimension."
            )
        is_fitted = np.ones(values.shape[1], bool)
        if not is_observed.all():
            is_fitted = (build_membership_matrix(subject_codes) @ is_observed[rows] > 0).sum(0) > 1
        responses = values[rows]
        if self.operator == "truncated" or not is_observed.all():
            responses = impute_missing(responses.astype(np.float64, copy=False))
        sketch = sketch_responses(responses)
        blocks = HeldOutBlocks.from_subjects(subject_codes)
        if sample.row_dim == "time":
            blocks = HeldOutBlocks.from_radius(len(rows), select_radius(sketch))
        encoders, scores, (features, solver, fit) = self._fit_operator(
            covariates, responses, sketch, blocks
        )
        residual_sd = _compute_rms(fit.residuals, np.ones(len(responses)), blocks.weights)
        log_scale_slopes, scales = fit_log_scale(solver, fit.residuals / (residual_sd + 1e-300))
        self.latent_model_ = LatentModel.from_normal_errors(
            intercept=np.where(is_fitted, fit.intercept, np.nan),
            slopes=fit.slopes.T,
            residual_sd=_compute_rms(fit.residuals, scales, blocks.weights),
            marginal=IdentityMarginal(),
        )
        if (log_scales := solver.design @ log_scale_slopes).any():
            self.latent_model_ = self.latent_model_._replace(
                log_scale_slopes=np.tile(log_scale_slopes, (len(residual_sd), 1)),
                log_scale_limits=np.tile(
                    [log_scales.min(), log_scales.max()], (len(residual_sd), 1)
                ),
            )
        self.design_ = FunctionalDesign(encoders, features)
        self.layout_, self.indexed_by_ = sample.layout, sample.indexed_by
        self.n_components_ = features.linear.shape[1]
        stored_rank = max(min(fit.slopes.shape), *(columns.shape[1] for columns in scores))
        self.disclosure_risk_ = find_subspace_disclosure(
            stored_rank, n_subjects
        ) or find_leverage_disclosure(np.hstack(scores), subject_codes)
        if not is_observed.all():
            fit.residuals[~(is_observed[rows] & is_fitted)] = np.nan
        return HeldOutResiduals(rows, fit.residuals, scales[:, None], blocks)

    def _fit_operator(
        self,
        covariates: dict[str, Covariates],
        responses: Floats,
        sketch: Floats,
        blocks: HeldOutBlocks,
    ) -> tuple[dict[str, PCAEncoder], Sequence[Floats], FittedOperator]:
        """Return each covariate's encoder and training scores, and the operator."""
        centered = [
            CenteredCovariate.from_values(name, x, self.domain) for name, x in covariates.items()
        ]
        if self.operator == "ridge":
            encoders, scores = zip(*_select_components(centered, sketch), strict=True)
            del centered  # frees a copy of each covariate
            operator = fit_ridge_operator(scores, responses, sketch, self.nonlinear, blocks)
        else:
            encoders, scores = zip(*(x.fit_encoder() for x in centered), strict=True)
            operator = fit_truncated_operator(scores, responses, self.n_components)
        return dict(zip(covariates, encoders, strict=True)), scores, operator


def _select_components(
    covariates: Sequence[CenteredCovariate], sketch: Floats
) -> list[tuple[PCAEncoder, Floats]]:
    """Encode each covariate by its leading components if they suffice, or else by all of them."""
    ranks = np.array([min(covariate.deviations.shape) for covariate in covariates])
    is_reduced = ranks > MAX_FULL_RANK
    n_columns = np.where(is_reduced, N_LEADING_COMPONENTS, ranks).sum()
    if not is_reduced.any() or 2 * n_columns > len(sketch):  # too few rows remain for the check
        return [covariate.fit_encoder() for covariate in covariates]
    encodings = [
        covariate.fit_encoder(N_LEADING_COMPONENTS if is_reduced[k] else None)
        for k, covariate in enumerate(covariates)
    ]
    basis = compute_principal_axes(np.hstack([scores for _, scores in encodings]))[0]
    for k in np.flatnonzero(is_reduced).tolist():
        reduction = estimate_error_reduction(
            basis, covariates[k].deviations, sketch - sketch.mean(axis=0)
        )
        if reduction >= MIN_ERROR_REDUCTION:
            encodings[k] = covariates[k].fit_encoder()
    return encodings


def _compute_rms(residuals: Floats, row_scales: Floats, row_weights: Floats) -> Floats:
    """Return the weighted RMS at each location of ``residuals`` divided by ``row_scales``."""
    weights = row_scales**-2 * row_weights / row_weights.sum()
    return np.asarray(np.sqrt(np.einsum("i,ij,ij->j", weights, residuals, residuals)))
