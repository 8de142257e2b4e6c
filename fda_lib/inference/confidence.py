"""Confidence bands for coefficients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Bools, Floats, Seed
from fda_lib.core.progress import report_progress
from fda_lib.core.validation import check_open_unit_interval
from fda_lib.design.contrasts import Terms, parse_contrasts
from fda_lib.inference.bootstrap import BootstrapSummary
from fda_lib.inference.censoring import CensoredContrasts
from fda_lib.inference.problem import (
    build_inference_problem,
    find_scale_dependent,
    reduce_latent_fits,
)
from fda_lib.inference.sandwich import InfluenceValues
from fda_lib.inputs.layout import replace_attrs
from fda_lib.pointwise.latent import LatentFit
from fda_lib.regression.base import FunctionOnScalarRegression, get_coef_units, get_smoothed_slopes
from fda_lib.regression.problem import RegressionProblem

# With N_BOOTSTRAP_DRAWS draws, the Monte Carlo standard error of a 95% band's level is 0.7%.
N_BOOTSTRAP_DRAWS = 1000


class Band(NamedTuple):
    """Smoothed estimates and their limits, as (location, contrast)."""

    lower: Floats
    estimate: Floats
    upper: Floats

    @classmethod
    def from_summary(
        cls, summary: BootstrapSummary, smoothed: Floats, level: float, multipliers: Floats | None
    ) -> Band:
        """Extend the limits of the unsmoothed estimates to contain the ``smoothed`` estimates."""
        lower, upper = summary.compute_limits(level, multipliers)
        smoothed = np.where(np.isnan(summary.errors.estimate), np.nan, smoothed)
        return cls(np.minimum(lower, smoothed), smoothed, np.maximum(upper, smoothed))

    def extend_limits(
        self, limits: tuple[Floats, Floats], columns: Bools | slice = np.s_[:]
    ) -> None:
        """Extend the contrasts at ``columns`` to contain the lower and upper ``limits``."""
        self.lower[:, columns] = np.minimum(self.lower[:, columns], limits[0])
        self.upper[:, columns] = np.maximum(self.upper[:, columns], limits[1])

    def to_dataset(
        self,
        problem: RegressionProblem,
        terms: Sequence[str],
        attrs: Mapping[str, Any],
        level: float,
        simultaneous: bool,
    ) -> xr.Dataset:
        variables = {
            name: replace_attrs(
                problem.sample.layout.restore_labels(values.T, {"term": terms}), attrs
            )
            for name, values in self._asdict().items()
        }
        return xr.Dataset(variables, attrs={"level": level, "simultaneous": int(simultaneous)})


@report_progress
def confidence_band(
    model: FunctionOnScalarRegression,
    X: pd.DataFrame,
    Y: xr.DataArray,
    level: float = 0.95,
    *,
    terms: Terms = None,
    simultaneous: bool = True,
    random_state: Seed = 0,
) -> xr.Dataset:
    """Compute a band that covers a term's whole coefficient function with probability ``level``.

    Smoothing biases peaks towards zero, so the band is computed from the unsmoothed estimate, and
    then extended to contain the smoothed estimate. Its standard errors account for the estimated
    marginals, unequal variance, repeat visits, ties and missing values.

    The coefficient of a numeric covariate is the slope in the population, so that of a symmetric
    U is 0. If the response has a floor or a ceiling, the coefficients of a copula model are those
    of its tied normal scores, which are nearer 0 than without it. The limits of an interaction are
    then from an ordinal probit model, and cover its value before censoring. :func:`effect` is in
    the response's units.

    Parameters
    ----------
    model : CopulaRegression or LinearRegression
        The model, fitted or not.
    X : pandas.DataFrame
        Covariates, indexed by subject or by scan.
    Y : xarray.DataArray
        Responses, as ``(subject, *locations)`` or ``(scan, *locations)``.
    level : float
        The probability of covering the true function.
    terms : str, sequence or mapping, optional
        As in :func:`permutation_test`, or a mapping from names to contrasts. By default, all.
    simultaneous : bool
        Cover all of a term's locations and panels at once, or else each location on its own.
    random_state : int, numpy.random.Generator or None
        Seeds the resamples.

    Returns
    -------
    xarray.Dataset
        ``lower``, ``estimate`` and ``upper``, over ``(term, *locations)``. They are NaN where the
        term is not estimable. The limits are infinite where too few subjects determine its
        variance, as for a group of one or two.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> band = fda.confidence_band(fda.CopulaRegression(), study.X, study.Y)
    >>> (band["upper"] < 0).any("node").to_series().to_dict()
    {'age': True, 'education': False, 'adas': True}
    """
    check_open_unit_interval("level", level)
    problem = build_inference_problem(model, X, Y)
    term_names, contrasts = parse_contrasts(problem.design, terms)
    if not term_names:
        raise ValueError("The model needs a term to give a band for, but its formula has none.")
    multipliers = draw_multipliers(problem, random_state) if simultaneous else None
    band = compute_contrast_band(model, problem, contrasts, level, multipliers)
    if (is_scale_dependent := find_scale_dependent(problem, contrasts)).any():
        winsorized_problem = replace(problem, method="winsorized")
        (summary,) = _summarize_contrasts(
            winsorized_problem, contrasts[is_scale_dependent], multipliers
        )
        band.extend_limits(summary.compute_limits(level, multipliers), is_scale_dependent)
    attrs = {"long_name": "coefficient", "units": get_coef_units(model)}
    dataset = band.to_dataset(problem, term_names, attrs, level, simultaneous)
    return dataset.assign_coords(problem.design.build_comparison_coords(contrasts))


def draw_multipliers(
    problem: RegressionProblem, seed: Seed, n_draws: int = N_BOOTSTRAP_DRAWS
) -> Floats:
    """Return standard normal (subject, draw) multipliers, invariant to the row order."""
    design, rng = problem.standardized, np.random.default_rng(seed)
    return design.reorder_subjects(rng.standard_normal((design.n_subjects, n_draws), np.float32))


def compute_contrast_band(
    model: FunctionOnScalarRegression,
    problem: RegressionProblem,
    contrasts: Floats,
    level: float,
    multipliers: Floats | None,
) -> Band:
    """Return the band of (contrast, column) combinations of the coefficients."""
    smoothed_estimates = get_smoothed_slopes(model, problem) @ contrasts.T
    summary, *other_summaries = _summarize_contrasts(problem, contrasts, multipliers)
    band = Band.from_summary(summary, smoothed_estimates, level, multipliers)
    for other_summary in other_summaries:
        band.extend_limits(other_summary.compute_limits(level, multipliers))
    return band


def _summarize_contrasts(
    problem: RegressionProblem, contrasts: Floats, multipliers: Floats | None
) -> list[BootstrapSummary]:
    """Return a summary for each model that the band must hold under. An interaction has two."""
    design = problem.standardized
    standardized_contrasts = design.standardize_contrasts(contrasts)
    censored_contrasts = CensoredContrasts.from_problem(problem, contrasts)
    derivatives, score_influence = problem.design.compute_score_influence(
        problem.sample.X, design.subject_codes
    )
    derivatives = contrasts @ derivatives / design.column_sd
    score_influence = design.sum_by_subject(score_influence)

    def summarize_influence(influence: InfluenceValues, fit: LatentFit) -> BootstrapSummary:
        coefficients = fit.regression.coefficients[:, 1:] / fit.scale[:, None]
        total_influence = influence.total + (derivatives @ coefficients.T).T @ score_influence
        return BootstrapSummary.from_influence(
            influence._replace(total=total_influence), fit, design, multipliers
        )

    def summarize_block(fit: LatentFit) -> list[BootstrapSummary]:
        influence = InfluenceValues.from_fit(fit, design, standardized_contrasts)
        if not censored_contrasts:
            return [summarize_influence(influence, fit)]
        first, second = censored_contrasts.compute_influences(influence, fit)
        summary = summarize_influence(first, fit)
        return [summary, summary if second is first else summarize_influence(second, fit)]

    def merge_blocks(blocks: Sequence[list[BootstrapSummary]]) -> list[BootstrapSummary]:
        return list(map(BootstrapSummary.merge_blocks, zip(*blocks, strict=True)))

    return reduce_latent_fits(problem, summarize_block, merge_blocks, n_resamples=N_BOOTSTRAP_DRAWS)
