"""The base class of the copula and linear regressions, which differ in the response scale."""

from abc import abstractmethod
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from fda_lib.core.arrays import Bools, Floats
from fda_lib.design.contrasts import Terms, parse_contrasts
from fda_lib.design.matrix import Design
from fda_lib.design.prediction_design import coarsen_design
from fda_lib.design.sites import accept_new_site
from fda_lib.domains import Geometry
from fda_lib.inputs.layout import Layout, Names, Periodic
from fda_lib.inputs.rows import check_dataframe
from fda_lib.inputs.sample import FunctionalSample, IrregularSample
from fda_lib.pointwise.latent import Method
from fda_lib.regression.coefficients import Penalty
from fda_lib.regression.disclosure import (
    find_leverage_disclosure,
    find_marginal_disclosure,
    find_missingness_disclosure,
)
from fda_lib.regression.estimate import estimate_on_grid
from fda_lib.regression.irregular import estimate_irregular_model
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.location_scale import fit_location_scale
from fda_lib.regression.model import BaseRegression
from fda_lib.regression.problem import RegressionEstimate, RegressionProblem
from fda_lib.regression.summary import build_summary, describe_fit, format_html
from fda_lib.smoothing.kernels import Kernel, Matern

# The kernel with which coef_at interpolates thresholded or unsmoothed coefficients, which are not
# in the span of a fitted kernel. Heuristic: length_scale is mid-range among the candidates.
FALLBACK_KERNEL = Matern(0.3)


class FunctionOnScalarRegression(BaseRegression):
    """A regression of curves on scalars, with coefficients in a reproducing kernel's space."""

    formula: str | None
    kernel: Kernel | None
    penalty: Penalty
    panels: Names
    domain: Geometry | None
    periodic: Periodic
    design_: Design
    _coef_units: str
    _training_digest: bytes | None = None  # not saved

    @abstractmethod
    def _get_method(self) -> Method: ...

    def _get_kernel(self) -> Kernel:
        if self.kernel is not None and not isinstance(self.kernel, Kernel):
            raise TypeError(f"kernel must be fda.Matern() or fda.Gaussian(), not {self.kernel!r}.")
        return self.kernel or Matern()

    def _build_layout(self, Y: xr.DataArray) -> Layout:
        return Layout.from_response(Y, self.panels, self.domain, self.periodic)

    def _fit_design(self, sample: FunctionalSample) -> tuple[Design, Floats]:
        check_dataframe(sample.X)
        method, codes = self._get_method(), sample.subject_codes
        # The thesis's estimators, Kendall's and the linear ridge, have no nuisance columns.
        is_adjusted = self.penalty == "risk" if method == "linear" else method == "normal_scores"
        is_ranked = method != "linear"
        if not isinstance(sample, IrregularSample):
            return Design.fit(self.formula, sample.X, codes, is_ranked, is_adjusted)
        X = sample.X.iloc[np.unique(codes, return_index=True)[1]]
        design, matrix = Design.fit(self.formula, X, np.arange(len(X)), is_ranked, is_adjusted)
        return design, matrix[codes]

    def _encode_levels(self, sample: FunctionalSample) -> Bools:
        return self._fit_design(sample)[0].encode_levels(sample.X)

    def _accept_new_site(self, sample: FunctionalSample, site: str | None) -> Design:
        return accept_new_site(self.design_, sample.X, site)

    def _fit_sample(self, sample: FunctionalSample) -> None:
        problem = build_problem(self, sample)
        if isinstance(sample, IrregularSample):
            estimate = estimate_irregular_model(problem, sample)
        else:
            estimate = estimate_on_grid(problem)
        layout, n_terms = sample.layout, problem.n_terms
        self.design_, self.latent_model_ = _fit_predictive_model(problem, estimate)
        self.n_subjects_, self.indexed_by_ = sample.n_subjects, sample.indexed_by
        self.layout_, self.slopes_ = layout, estimate.slopes
        coef = np.where(estimate.estimable, estimate.slopes, np.nan).T[:n_terms]
        self.coef_ = self._label_coefficients(layout, coef, None)
        self.n_observed_ = layout.restore_labels(estimate.counts, name="n_observed", units="curves")
        smoothing_parameters = estimate.smoothing._asdict()
        self.smoothing_ = layout.restore_panel_labels(
            {
                name: values[:, :n_terms]
                for name, values in smoothing_parameters.items()
                if name != "maps"
            },
            {"term": list(problem.design.terms)},
        )
        self.gcv_, self.disclosure_risk_ = estimate.gcv, _find_disclosure(problem, estimate)
        self._training_digest = problem.compute_digest()

    def _label_coefficients(self, layout: Layout, values: Floats, terms: Terms) -> xr.DataArray:
        names, contrasts = parse_contrasts(self.design_, terms)
        coef = layout.restore_labels(values, {"term": names}, "coefficient", self._coef_units)
        comparison = self.design_.build_comparison_coords(contrasts)
        return coef.assign_coords(comparison) if comparison else coef

    def coef_at(self, at: Any = None, **coordinates: Any) -> xr.DataArray:
        """Evaluate the coefficient functions between the observed locations.

        Parameters
        ----------
        at : array_like or mapping, optional
            Points of a curve, or a mapping from axes to points.
        **coordinates : array_like
            Points by the name of their axis, as in ``coef_at(node=2.5)``.

        Returns
        -------
        xarray.DataArray
            ``(term, *locations)``. An axis that is given as one number is dropped.
        """
        check_is_fitted(self)
        layout, (target, scalar_dims) = self.layout_, self.layout_.select_points(at, **coordinates)
        is_estimable = np.isfinite(self.coef_.to_numpy().reshape(-1, layout.template.size))
        smoothing_scales = self.smoothing_["length_scale"].where(self.smoothing_["threshold"] == 0)
        length_scales = smoothing_scales.to_numpy().reshape(len(is_estimable), -1)
        values = np.full((len(is_estimable), target.template.size), np.nan)
        for panel, (source_indices, output_indices) in enumerate(
            zip(layout.panels, target.panels, strict=True)
        ):
            for term in np.flatnonzero(is_estimable[:, source_indices].any(axis=1)):
                kernel: Kernel = FALLBACK_KERNEL
                if not np.isnan(length_scale := length_scales[term, panel]):
                    kernel = replace(self._get_kernel(), length_scale=length_scale)
                smoother = kernel.build_grid_smoother(
                    layout.grid, is_estimable[term, source_indices] * 1.0
                )
                fitted_slopes = self.slopes_[source_indices, term]
                values[term, output_indices] = smoother.interpolate(fitted_slopes, target.grid.axes)
        return self._label_coefficients(target, values, None).squeeze(scalar_dims)

    def contrast(self, terms: Terms) -> xr.DataArray:
        """Compute linear combinations of the coefficient functions.

        Parameters
        ----------
        terms : str, sequence or mapping
            Terms, factors or differences, as in ``{"AD vs MCI": "group[AD] - group[MCI]"}``.

        Returns
        -------
        xarray.DataArray
            ``(term, *locations)``, in the units of ``coef_``.
        """
        check_is_fitted(self)
        weights = parse_contrasts(self.design_, terms)[1][:, : len(self.design_.terms)]
        coef = self.coef_.to_numpy().reshape(weights.shape[1], -1)
        values = np.where((weights != 0) @ np.isnan(coef), np.nan, weights @ np.nan_to_num(coef))
        return self._label_coefficients(self.layout_, values, terms)

    def summary(self) -> pd.DataFrame:
        """Summarise the coefficient functions.

        Returns
        -------
        pandas.DataFrame
            A row for each term and panel: the mean, the peak and its location, and the smoothing.
            With repeat visits, ``comparison`` says whether it is within or between subjects.
        """
        check_is_fitted(self)
        return build_summary(self.layout_, self.coef_, self.smoothing_)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if not hasattr(self, "coef_"):
            return {"text/plain": repr(self)}
        intercept = self.latent_model_.intercept
        notes = describe_fit(self.layout_, self.n_subjects_, self.n_observed_, intercept)
        notes.append(f"Effects are in {self._coef_units}.")
        if self.design_.is_within.any():
            notes.append("Terms that are compared within subjects are per unit of the covariate.")
        html = format_html(repr(self), notes, self.summary())
        return {"text/plain": repr(self), "text/html": html}


def build_problem(model: FunctionOnScalarRegression, sample: FunctionalSample) -> RegressionProblem:
    """Check the model's settings, and build its design for ``sample``."""
    penalty: object = model.penalty
    if penalty not in ("risk", "gcv") and not (isinstance(penalty, Real) and not penalty < 0):
        raise ValueError(f"penalty must be 'risk', 'gcv' or a number >= 0, not {penalty!r}.")
    design, matrix = model._fit_design(sample)
    return RegressionProblem(
        sample=sample,
        design=design,
        matrix=matrix,
        method=model._get_method(),
        kernel=model._get_kernel(),
        penalty=model.penalty,
    )


def get_smoothed_slopes(model: FunctionOnScalarRegression, problem: RegressionProblem) -> Floats:
    """Return the (location, column) slopes: the model's own if it is fitted to ``problem``."""
    digest = model._training_digest
    is_current = digest is not None and digest == problem.compute_digest()
    return model.slopes_ if is_current else estimate_on_grid(problem).slopes


def get_coef_units(model: FunctionOnScalarRegression) -> str:
    return model._coef_units


def _fit_predictive_model(
    problem: RegressionProblem, estimate: RegressionEstimate
) -> tuple[Design, LatentModel]:
    """Return the prediction design and model. The thesis's estimators reuse ``estimate``."""
    if problem.method != "normal_scores":
        return problem.design, estimate.latent_model
    if estimate.pointwise is None:
        sample = problem.sample
        return coarsen_design(problem.design, sample.X, sample.subject_codes), estimate.latent_model
    return fit_location_scale(problem, estimate.pointwise, estimate.slopes)


def _find_disclosure(problem: RegressionProblem, estimate: RegressionEstimate) -> str | None:
    sample = problem.sample
    risk = find_leverage_disclosure(problem.matrix, sample.subject_codes)
    if not isinstance(sample, IrregularSample) and estimate.counts.min() < len(problem.matrix):
        levels = problem.design.encode_levels(sample.X)
        risk = risk or find_missingness_disclosure(levels, sample.values, sample.subject_codes)
    if problem.method == "kendall":
        risk = risk or find_marginal_disclosure(len(estimate.counts))
    return risk
