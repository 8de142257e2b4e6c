"""Tests and bands for interactions where a floor, a ceiling or unequal variance would bias them.

At a censored location, the ordinal probit model replaces the tied normal scores. Where the cells
differ in variance, an interaction must also be significant in a probit model with a variance for
each cell. That model cannot replace the first, since it mistakes skewed noise for an interaction.
This is an intersection-union test, and its band is the union of the two bands.

With repeat visits the probit's rows are treated as independent, the design is adjusted for its
subject means, and whole subjects are resampled, as in Liang and Zeger (1986), Biometrika 73, 13-22.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple, cast

import numpy as np
from scipy import linalg

from fda_lib.core.arrays import Bools, Floats, Ints
from fda_lib.core.parallel import concatenate_locations, slice_locations
from fda_lib.inference.heteroscedasticity import is_biased_by_variance, is_variance_unequal
from fda_lib.inference.null_distribution import ScoreMaps
from fda_lib.inference.problem import find_latent_interactions
from fda_lib.inference.sandwich import InfluenceValues, sum_products
from fda_lib.inference.sign_flips import flip_signs
from fda_lib.inference.sign_matrix import PackedSigns, pack_signs
from fda_lib.marginals.ranks import SortedRows
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.latent import LatentFit, fit_latent
from fda_lib.pointwise.ordinal_probit import (
    find_censored_locations,
    fit_ordinal_probit,
)
from fda_lib.regression.problem import RegressionProblem

type Resample[Draws] = Callable[[LatentFit, Draws], ScoreMaps]

BATCH_VALUES = 2**15  # heuristic: this many responses amortise the Python calls of a Newton step


class ProbitFit(NamedTuple):
    """The ``ProbitEstimates`` at some locations, with influence values by subject."""

    indices: Ints
    estimate: Floats
    influence: Floats
    covariance: Floats
    omitted_statistic: Floats

    def flip_signs(self, signs: PackedSigns) -> ScoreMaps:
        whitening = np.linalg.inv(np.linalg.cholesky(self.covariance))
        influence = whitening @ self.influence
        variance = sum_products(influence, influence).mean(axis=1)
        # A small group that is entirely censored has residuals near 0, so the observed score is
        # standardised by at least the model's variance, which is 1.
        scores = (whitening @ self.estimate[:, :, None])[:, :, 0]
        scores *= np.sqrt(np.minimum(variance, 1))[:, None]
        return flip_signs(scores, influence.astype(np.float32), variance, signs)

    def limit_scores(self, observed: Floats) -> None:
        """Overwrite the (location, contrast) ``observed`` scores where this fit's are smaller."""
        if len(self.indices):
            signs = pack_signs(np.ones((self.influence.shape[2], 1), bool))
            scores = self.flip_signs(signs).observed
            is_smaller = (scores**2).sum(axis=1) < (observed[self.indices] ** 2).sum(axis=1)
            observed[self.indices[is_smaller]] = scores[is_smaller]

    def replace_influence(self, values: InfluenceValues, columns: Ints) -> InfluenceValues:
        """Return ``values`` with this fit's in the contrasts at ``columns``, without mutation."""
        if not len(self.indices):
            return values
        values, selection = deepcopy(values), (self.indices[:, None], columns)
        is_estimable = np.isfinite(values.estimate[selection])
        values.estimate[selection] = np.where(is_estimable, self.estimate, np.nan)
        values.total[selection] = values.residual[selection] = self.influence
        values.homoscedastic_variance[selection] = np.diagonal(self.covariance, axis1=1, axis2=2)
        return values


class CensoredContrasts(NamedTuple):
    """Contrasts that involve an interaction, and the (column, row) design of their probit model."""

    design: StandardizedDesign
    columns: Floats
    # The between-subject interactions of the interacting factors, then their main effects.
    scale_columns: Floats
    n_scale_interactions: int
    contrasts: Floats
    is_interaction: Bools

    @classmethod
    def from_problem(
        cls, problem: RegressionProblem, contrasts: Floats
    ) -> CensoredContrasts | None:
        """Return None unless one of ``contrasts`` involves an interaction on the latent scale."""
        if not (is_interaction := find_latent_interactions(problem, contrasts)).any():
            return None
        design, terms = problem.standardized, list(problem.design.terms.values())
        columns, used_terms = design.matrix, np.flatnonzero(contrasts.any(axis=0)[: len(terms)])
        factors = {name for index in used_terms for name, _ in terms[index]}
        indices = [k for k, term in enumerate(terms) if factors >= {name for name, _ in term}]
        main_effects = [1 + k for k in indices if len(terms[k]) == 1]
        interactions = [
            1 + k for k in indices if len(terms[k]) > 1 and not problem.design.is_within[k]
        ]
        if design.subject_design:
            columns = np.hstack([columns, design.subject_design.compute_residualized_means()])
        padding = (0, 0), (0, columns.shape[1] - design.matrix.shape[1])
        contrasts = np.pad(design.standardize_contrasts(contrasts), padding)[:, 1:]
        columns = np.ascontiguousarray(columns.T)
        scale_columns = columns[interactions + main_effects]
        return cls(design, columns[1:], scale_columns, len(interactions), contrasts, is_interaction)

    def resample(
        self, resample: Resample[PackedSigns], fit: LatentFit, signs: PackedSigns
    ) -> ScoreMaps:
        """Return the maps of ``resample``, with the probit's score test at censored locations."""
        maps = resample(fit, signs)
        censored, heteroscedastic = self._fit_models(fit, maps.observed, self.contrasts, True)
        if len(indices := censored.indices):
            maps.observed[indices], maps.resampled[indices] = censored.flip_signs(signs)
        heteroscedastic.limit_scores(maps.observed)
        return maps

    def limit_scores(self, resample: Resample[Floats], fit: LatentFit, draws: Floats) -> ScoreMaps:
        """Return the maps of ``resample``, with the probits' observed scores where smaller."""
        maps = resample(fit, draws)
        for probit in self._fit_models(fit, maps.observed, self.contrasts, True):
            probit.limit_scores(maps.observed)
        return maps

    def compute_influences(
        self, values: InfluenceValues, fit: LatentFit
    ) -> tuple[InfluenceValues, InfluenceValues]:
        """Return ``values`` corrected for censoring, and then for unequal variance too."""
        (columns,) = self.is_interaction.nonzero()
        censored, heteroscedastic = self._fit_models(
            fit, values.estimate[:, columns], self.contrasts[columns], False
        )
        values = censored.replace_influence(values, columns)
        return values, heteroscedastic.replace_influence(values, columns)

    def _fit_models(
        self, fit: LatentFit, estimate: Floats, contrasts: Floats, is_constrained: bool
    ) -> tuple[ProbitFit, ProbitFit]:
        """Fit the censored locations without scale interactions, and the heteroscedastic with them.

        Locations with no finite (location, contrast) ``estimate`` are skipped.
        """
        is_estimable, n_omitted = np.isfinite(estimate).any(axis=1), self.n_scale_interactions
        indices = find_censored_locations(cast(SortedRows, fit.sorted_rows))
        indices = indices[is_estimable[indices]]
        censored = self._fit(fit, indices, contrasts, is_constrained, n_omitted)
        is_biased = np.zeros_like(is_estimable)
        if n_omitted:
            is_biased = self._is_biased_by_variance(fit, is_constrained)
            # Tied scores differ in variance through censoring alone, so the probit tests them.
            is_biased[indices] = is_variance_unequal(censored.omitted_statistic, n_omitted)
        indices = np.flatnonzero(is_biased & is_estimable)
        return censored, self._fit(fit, indices, contrasts, is_constrained, 0)

    def _is_biased_by_variance(self, fit: LatentFit, is_constrained: bool) -> Bools:
        design = self.design
        basis = linalg.orth(self.contrasts[self.is_interaction, : len(design.column_sd)].T).T
        is_biased = is_biased_by_variance(fit, design, basis, self.scale_columns)
        indices = fit.transformed_locations[~is_biased[fit.transformed_locations]]
        if len(indices) and not is_constrained:
            # A fitted transformation can turn unequal variance into an interaction. So the variance
            # is also tested with the interaction held at zero.
            block = np.where(fit.missing[indices], np.nan, fit.scores[indices]).T
            null_fit = fit_latent(block, design, "normal_scores", np.pad(basis, ((0, 0), (1, 0))))
            is_biased[indices] = is_biased_by_variance(null_fit, design, basis, self.scale_columns)
        return is_biased

    def _fit(
        self, fit: LatentFit, indices: Ints, contrasts: Floats, is_constrained: bool, n_omitted: int
    ) -> ProbitFit:
        """Fit the locations at ``indices``, and sum the influence values by subject."""
        if not len(indices):
            return ProbitFit(indices, *[np.empty(0)] * 4)
        n_batches = min(len(indices) * self.columns.shape[1] // BATCH_VALUES + 1, len(indices))
        estimate, influence, covariance, omitted_statistic = concatenate_locations(
            [
                fit_ordinal_probit(
                    slice_locations(cast(SortedRows, fit.sorted_rows), batch),
                    self.columns,
                    self.scale_columns,
                    contrasts,
                    is_constrained,
                    n_omitted,
                )
                for batch in np.array_split(indices, n_batches)
            ]
        )
        if fit.random_intercept:  # the within-subject variance bounds that of any contrast below
            covariance *= 1 - fit.random_intercept.solver.icc[indices, None, None]
        # Maximum likelihood underestimates a variance by the fraction of parameters per subject.
        n_parameters = len(self.columns) + len(self.scale_columns) - n_omitted
        n_parameters -= is_constrained * len(contrasts)
        counts = np.minimum(fit.counts[indices], self.design.n_subjects)[:, None, None]
        inflation = counts / np.maximum(counts - n_parameters, 1)
        influence = self.design.sum_by_subject(influence) * np.sqrt(inflation)
        return ProbitFit(indices, estimate, influence, covariance * inflation, omitted_statistic)
