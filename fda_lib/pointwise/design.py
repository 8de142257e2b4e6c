"""The design matrix in the form that the pointwise solvers use."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fda_lib.core.arrays import Floats, Ints, sum_groups
from fda_lib.pointwise.least_squares import InverseGramMatrices, invert_grams
from fda_lib.pointwise.subject_design import SubjectDesign


class StandardizedDesign(NamedTuple):
    """A column of ones, then columns of unit variance, with the subject of each row."""

    matrix: Floats
    column_major_matrix: Floats  # a copy of `matrix`, which BLAS multiplies faster
    column_sd: Floats  # of each column but the first, before standardisation
    n_nuisance_columns: int
    complete_grams: InverseGramMatrices  # at a location with no missing values
    subject_codes: Ints
    subject_design: SubjectDesign | None  # None if each subject has one row

    @classmethod
    def from_matrix(
        cls, centered: Floats, n_nuisance_columns: int, subject_codes: Ints
    ) -> StandardizedDesign:
        column_sd = centered.std(axis=0)
        matrix = np.column_stack([np.ones(len(centered)), centered / column_sd])
        grams = invert_grams(matrix, np.zeros((1, len(matrix)), dtype=bool), n_nuisance_columns)
        subject_design = None
        if subject_codes.max() + 1 < len(subject_codes):
            subject_design = SubjectDesign.from_matrix(matrix, subject_codes, n_nuisance_columns)
        return cls(
            matrix,
            np.asfortranarray(matrix),
            column_sd,
            n_nuisance_columns,
            grams,
            subject_codes,
            subject_design,
        )

    @property
    def has_repeats(self) -> bool:
        return self.subject_design is not None

    @property
    def n_subjects(self) -> int:
        return int(self.subject_codes.max()) + 1

    @property
    def rows_per_subject(self) -> float:
        return len(self.matrix) / self.n_subjects

    def sum_by_subject(self, row_values: Floats) -> Floats:
        """Sum the last axis by subject. Without repeats, return ``row_values`` unchanged."""
        return sum_groups(row_values, self.subject_codes) if self.has_repeats else row_values

    def reorder_subjects[Scalar: np.generic](self, by_subject: NDArray[Scalar]) -> NDArray[Scalar]:
        """Reorder the first axis of ``by_subject`` from code order to ``sum_by_subject`` order."""
        return by_subject if self.has_repeats else by_subject[self.subject_codes]

    def standardize_contrasts(self, contrasts: Floats) -> Floats:
        """Convert ``contrasts`` of the original coefficients to the standardised design."""
        return np.pad(contrasts / self.column_sd, ((0, 0), (1, 0)))
