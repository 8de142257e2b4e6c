"""The estimate on shared locations: a pointwise fit, then the smoothing of each panel."""

from functools import partial

import numpy as np
import xarray as xr

from fda_lib.core.arrays import Floats, Ints
from fda_lib.core.parallel import map_threads, slice_locations
from fda_lib.marginals.marginal import IdentityMarginal, QuantileMarginal
from fda_lib.pointwise.estimates import PointwiseEstimates, fit_pointwise
from fda_lib.regression.coefficients import build_gcv_penalties, smooth_by_gcv, smooth_by_risk
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.problem import RegressionEstimate, RegressionProblem
from fda_lib.smoothing.selection import SmoothingResult

# The number of wild-bootstrap draws that estimate the noise spectrum. Heuristic: a panel with more
# than MAX_SMALL_PANEL_SIZE locations needs fewer, because the estimate averages over locations.
SMALL_PANEL_DRAWS, LARGE_PANEL_DRAWS = 64, 8
MAX_SMALL_PANEL_SIZE = 2048


def get_draw_count(problem: RegressionProblem) -> int:
    """Return the number of noise draws that the choice of smoothing needs."""
    if problem.penalty != "risk":
        return 1
    is_small = problem.sample.layout.panels.shape[1] <= MAX_SMALL_PANEL_SIZE
    return SMALL_PANEL_DRAWS if is_small else LARGE_PANEL_DRAWS


def estimate_on_grid(problem: RegressionProblem) -> RegressionEstimate:
    pointwise, covariance = fit_pointwise(
        problem.sample.values, problem.standardized, problem.method, get_draw_count(problem)
    )
    is_fitted = np.isfinite(pointwise.residual_variance)
    if not is_fitted.any():
        raise ValueError(
            f"A location needs {problem.n_terms + 3} observed values that are not all equal, but "
            f"no location of Y has them (the largest count is {pointwise.counts.max()})."
        )
    strata = np.zeros(problem.matrix.shape[1], np.intp)
    if subject_design := problem.standardized.subject_design:
        strata[subject_design.within_columns - 1] = 1
    smoothing, gcv = smooth_panels(problem, pointwise, covariance, strata)
    slopes = np.empty(pointwise.slopes.shape)
    slopes[problem.sample.layout.panels] = smoothing.maps.transpose(0, 2, 1)
    is_linear = problem.method == "linear"
    latent_model = LatentModel.from_normal_errors(
        intercept=np.where(is_fitted, pointwise.intercept, np.nan),
        slopes=slopes,
        residual_sd=np.sqrt(pointwise.residual_variance),
        marginal=IdentityMarginal() if is_linear else QuantileMarginal(pointwise.quantile_table),
    )
    return RegressionEstimate(
        latent_model=latent_model,
        slopes=slopes,
        estimable=pointwise.estimable,
        counts=pointwise.counts,
        smoothing=smoothing,
        gcv=gcv,
        pointwise=pointwise,
    )


def smooth_panels(
    problem: RegressionProblem,
    pointwise: PointwiseEstimates,
    covariance: Floats,
    strata: Ints | None = None,
) -> tuple[SmoothingResult, xr.DataArray | None]:
    """Smooth the slopes of each panel. Also return the GCV curves, if there are any.

    ``strata`` indexes each column's noise fields. By default there is one set, or one per column.
    """
    layout, penalty = problem.sample.layout, problem.penalty
    is_contiguous = len(layout.panels) == 1 and (np.diff(layout.panels) == 1).all()
    panels = (
        [pointwise]
        if is_contiguous
        else [slice_locations(pointwise, locations) for locations in layout.panels]
    )
    build_smoother, gcv = partial(problem.kernel.build_smoother, layout.domain), None
    if penalty == 0 or layout.panels.shape[1] == 1:
        results = [SmoothingResult.from_unsmoothed(panel.slopes.T) for panel in panels]
    elif penalty == "risk":
        if strata is None:
            strata = np.arange(pointwise.slopes.shape[1]) % pointwise.noise.shape[1]
        results = map_threads(
            lambda panel: smooth_by_risk(panel, build_smoother, problem.n_terms, strata), panels
        )
    else:
        penalties = build_gcv_penalties(covariance) if penalty == "gcv" else np.array([penalty])
        n_subjects, is_standardized = problem.sample.n_subjects, problem.method != "linear"
        fits = [
            smooth_by_gcv(panel, build_smoother, covariance, n_subjects, penalties, is_standardized)
            for panel in panels
        ]
        results, criteria = [result for result, _ in fits], [criterion for _, criterion in fits]
        gcv = layout.restore_panel_labels({"GCV": np.stack(criteria)}, {"penalty": penalties})[
            "GCV"
        ]
    return SmoothingResult(*map(np.stack, zip(*results, strict=True))), gcv
