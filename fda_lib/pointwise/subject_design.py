"""The Gram matrices of a design with a random intercept for each subject.

The covariance of a subject's rows is proportional to ``(1 - icc) I + icc J``. The intraclass
correlation ``icc`` is rounded to a bin, so that locations with the same missingness pattern
and bin share one inverse Gram matrix.

A column that varies within subjects is adjusted for its subject mean (Mundlak 1978), so its
coefficient is the within-subject slope, regardless of dropout. The means are first residualised on
the between-subject columns. A between-subject coefficient then averages over the patterns of
follow-up (Little 1995), and does not condition on them: dropout can depend on the response.
"""

from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Bools, Floats, Ints, sum_groups
from fda_lib.core.parallel import BLOCK_VALUES, concatenate_locations, map_arrays
from fda_lib.pointwise.least_squares import JITTER, InverseGramMatrices, invert_with_ridge

# The bin width in log(1 - icc). Binning changes the weights and variances by at most 5%.
ICC_BIN_WIDTH = 0.1
N_ICC_BINS = 70  # up to an icc of 0.999


class SubjectMoments(NamedTuple):
    """The design within and between subjects, with missingness patterns along each first axis."""

    observed: Bools  # (pattern, row)
    sizes: Floats  # (pattern, subject): the number of observed rows
    # (pattern, column, subject): the subject means, then the residualised means of within_columns.
    means: Floats
    within_gram: Floats  # (pattern, column, column), of the deviations from the means
    average_size: Floats  # the multiplier of the between-subject variance in its mean square


class BinnedGrams(NamedTuple):
    """The Gram matrices for pairs of a missingness pattern and a bin, along each first axis."""

    missing_pattern: Ints
    icc: Floats
    # (pair, column of `means`, column): partials the residualised means out of the design columns.
    adjustment: Floats
    within_gram: Floats
    between_gram: Floats


class SubjectDesign(NamedTuple):
    """A standardised design in which subjects have several rows."""

    matrix: Floats
    subject_codes: Ints
    within_columns: Ints  # the columns that vary within subjects
    n_nuisance_columns: int
    complete: tuple[SubjectMoments, BinnedGrams] | None = None  # with no missing values

    @classmethod
    def from_matrix(
        cls, matrix: Floats, subject_codes: Ints, n_nuisance_columns: int
    ) -> SubjectDesign:
        first_rows = np.unique(subject_codes, return_index=True)[1]
        is_varying = (np.abs(matrix - matrix[first_rows][subject_codes]) > JITTER).any(axis=0)
        design = cls(matrix, subject_codes, np.flatnonzero(is_varying), n_nuisance_columns)
        moments = design.compute_moments(np.ones((1, len(matrix)), dtype=bool))
        n_batches = -(-N_ICC_BINS * moments.means.size // BLOCK_VALUES)
        batches = np.array_split(np.arange(N_ICC_BINS), min(n_batches, N_ICC_BINS))
        grams = concatenate_locations([_compute_grams(moments, keys) for keys in batches])
        return design._replace(complete=(moments, grams))

    def compute_moments(self, observed: Bools) -> SubjectMoments:
        if self.complete is not None and observed.all():
            return self.complete[0]
        codes, within_columns = self.subject_codes, self.within_columns
        row_counts = sum_groups(observed * 1.0, codes)
        within_values = observed[:, None] * self.matrix[:, within_columns].T
        varying_means = sum_groups(within_values, codes) / np.maximum(row_counts, 1)[:, None]
        means = self.matrix[np.unique(codes, return_index=True)[1]] * (row_counts > 0)[:, :, None]
        between_means = np.delete(means, within_columns, axis=2)
        means[:, :, within_columns] = varying_means.mT
        slopes = _solve_ridge(
            between_means.mT @ between_means, between_means.mT @ varying_means.mT, len(codes)
        )
        deviations = (within_values - varying_means[:, :, codes]) * observed[:, None]
        within_gram = np.zeros((len(observed), *self.matrix.shape[1:] * 2))
        within_gram[:, *np.ix_(within_columns, within_columns)] = deviations @ deviations.mT
        n_rows, n_subjects = np.maximum(row_counts.sum(axis=1), 1), (row_counts > 0).sum(axis=1)
        average_size = (n_rows - (row_counts**2).sum(axis=1) / n_rows) / np.maximum(
            n_subjects - 1, 1
        )
        means = np.ascontiguousarray(
            np.dstack([means, varying_means.mT - between_means @ slopes]).mT
        )
        return SubjectMoments(observed, row_counts, means, within_gram, np.maximum(average_size, 1))

    def compute_residualized_means(self) -> Floats:
        """Return the (row, column) residualised subject means of ``within_columns``."""
        moments = self.compute_moments(np.ones((1, len(self.matrix)), dtype=bool))
        return moments.means[0, self.matrix.shape[1] :].T[self.subject_codes]

    def invert_grams(
        self,
        moments: SubjectMoments,
        missing_pattern: Ints,
        variance_ratio: Floats,
        null_contrasts: Floats | None,
    ) -> tuple[InverseGramMatrices, BinnedGrams]:
        """Invert the Gram matrices. ``variance_ratio`` is between / within variance by location."""
        bins = np.minimum(np.log1p(variance_ratio) / ICC_BIN_WIDTH, N_ICC_BINS - 1).round()
        keys, pattern = np.unique(
            missing_pattern * N_ICC_BINS + bins.astype(int), return_inverse=True
        )
        if self.complete is not None and moments is self.complete[0]:
            binned_grams = map_arrays(lambda array: array[keys], self.complete[1])
        else:
            binned_grams = _compute_grams(moments, keys)
        observed = moments.observed[binned_grams.missing_pattern]
        total_gram = binned_grams.within_gram + binned_grams.between_gram
        grams = invert_with_ridge(total_gram, pattern, observed, self.n_nuisance_columns)
        return grams if null_contrasts is None else grams.constrain(null_contrasts), binned_grams


def compute_mean_precisions(sizes: Floats, icc: Floats) -> Floats:
    """Return total variance / variance of each subject's mean. ``sizes`` and ``icc`` broadcast."""
    return sizes / (1 + np.maximum(sizes - 1, 0) * icc)


def _compute_grams(moments: SubjectMoments, keys: Ints) -> BinnedGrams:
    missing_pattern, bins = np.divmod(keys, N_ICC_BINS)
    icc, n_columns = -np.expm1(-ICC_BIN_WIDTH * bins), moments.within_gram.shape[1]
    means = moments.means[missing_pattern]
    precisions = compute_mean_precisions(moments.sizes[missing_pattern], icc[:, None])
    gram = (means * precisions[:, None]) @ means.mT
    auxiliary_gram = gram[:, n_columns:]
    slopes = _solve_ridge(
        auxiliary_gram[:, :, n_columns:], auxiliary_gram[:, :, :n_columns], means.shape[2]
    )
    identity = np.broadcast_to(np.eye(n_columns), (len(keys), n_columns, n_columns))
    adjustment = np.concatenate([identity, -slopes], axis=1)
    within_gram = moments.within_gram[missing_pattern] / (1 - icc)[:, None, None]
    return BinnedGrams(
        missing_pattern, icc, adjustment, within_gram, adjustment.mT @ gram @ adjustment
    )


def _solve_ridge(gram: Floats, products: Floats, n_rows: int) -> Floats:
    return np.linalg.solve(gram + JITTER * n_rows * np.eye(gram.shape[1]), products)
