"""Numeric encoding of each factor of a formula, for training and new subjects alike."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fda_lib.core.arrays import Floats
from fda_lib.core.validation import format_labels
from fda_lib.design.expression import Expression, check_python_operators
from fda_lib.inputs.covariates import check_numeric_text, format_level, is_numeric, quote_name
from fda_lib.marginals.ranks import compute_vector_normal_scores

# The maximum knot count of a score table, which gives a spacing of about 0.03 in normal score.
MAX_SCORE_KNOTS = 256
# The width, in normal scores, of the chord that sets the initial extrapolation slope at each end of
# a score table. Heuristic: a slope from only the last two knots has high variance.
TAIL_CHORD_WIDTH = 1.0
# Heuristic: the number of quantiles per variable at which a row is evaluated in isolation, to
# detect dependence on other rows.
N_PROBE_ROWS = 9
# Matches the names (lower case, without separators) of integer-coded categorical columns. It is
# applied with fullmatch, so that age_at_diagnosis is numeric.
CODE_COLUMN_PATTERN = re.compile(
    r"(scan|scanning|mri?|imaging|acq|acquisition|study|recruitment|assessment|clinical|primary"
    r"|baseline)?"
    r"(site|cent(er|re)|hospital|clinic|scanner|manufacturer|vendor|diagnosis|diagnostic|diag|dx"
    r"|subject|participant)s?"
    r"(id|idx|index|code|key|no|nr|num|number|label|name|type|model|group|category|class|status"
    r"|bl|baseline)*"
)


@dataclass(frozen=True, eq=False)
class Factor:
    """Indicators if it has ``levels``, a normal score if it has ``scores``, else raw values."""

    expression: Expression
    state: dict[str, Any]  # of the stateful transforms in the expression
    levels: tuple[str, ...] = ()
    scores: Floats | None = None  # (2, knot): values and their normal scores
    tail_chord_width: float = TAIL_CHORD_WIDTH
    # If `scores` was replaced: the normal score per unit of the value along the longer tail.
    normal_tail_slope: float | None = None
    level_weights: Floats | None = None  # (level,): if given, the encoding of every row
    new_level: str | None = None  # the only level that a model adapted to a new site accepts

    @classmethod
    def fit(
        cls, expression: Expression, columns: Mapping[str, pd.Series], ranked: bool
    ) -> tuple[Factor, Floats]:
        """Return the factor, and its (row, column) encoding of the training data."""
        check_python_operators(expression, columns)
        state: dict[str, Any] = {}
        values = expression.evaluate(columns, state)
        levels = _find_levels(expression, values)
        factor = cls(expression, state, levels)
        encoding = factor._encode_values(values, columns)
        if not expression.is_elementwise:
            factor._check_row_independence(columns, encoding)
        if levels or not ranked or encoding.shape[1] > 1:
            return factor, encoding
        scores = compute_vector_normal_scores(encoding[:, 0])
        unique_values, first_rows = np.unique(encoding, return_index=True)
        score_table = np.stack([unique_values, scores[first_rows]])
        if len(unique_values) > MAX_SCORE_KNOTS:
            grid = np.linspace(scores.min(), scores.max(), MAX_SCORE_KNOTS)
            score_table = score_table[:, np.unique(np.searchsorted(score_table[1], grid))]
        return cls(expression, state, scores=score_table), scores[:, None]

    @property
    def stem(self) -> str:
        """The prefix of the level term names: ``group`` for ``C(group, reference="CN")``."""
        text, variables = self.expression
        return variables[0] if text.startswith("C(") else text

    @property
    def is_binary(self) -> bool:
        """Whether the factor is a ranked covariate with two values."""
        return self.scores is not None and self.scores.shape[1] == 2

    def encode(self, columns: Mapping[str, pd.Series]) -> Floats:
        """Return the (row, column) encoding of new data."""
        encoding = self._encode_values(self.expression.evaluate(columns, self.state), columns)
        return encoding if self.scores is None else self.compute_scores(encoding)

    def compute_scores(self, encoded: Floats) -> Floats:
        """Interpolate ``scores`` at ``encoded``. Extrapolate by arcsinh of the tail chords."""
        knots, scores = np.asarray(self.scores)
        interpolated: Floats = np.interp(encoded, knots, scores)
        if not ((encoded < knots[0]) | (encoded > knots[-1])).any():
            return interpolated
        lower_slope, upper_slope = self.compute_tail_slopes()
        lower_excess = np.minimum(encoded - knots[0], 0) * lower_slope
        upper_excess = np.maximum(encoded - knots[-1], 0) * upper_slope
        return np.asarray(interpolated + np.arcsinh(lower_excess + upper_excess))

    def compute_tail_slopes(self) -> Floats:
        """Return the normal score per unit of the value, along the lower and the upper chord."""
        knots, scores = np.asarray(self.scores)
        low_knot = min(np.searchsorted(scores, scores[0] + self.tail_chord_width), len(scores) - 1)
        high_knot = max(np.searchsorted(scores, scores[-1] - self.tail_chord_width) - 1, 0)
        starts, ends = [0, high_knot], [low_knot, -1]
        return np.asarray((scores[ends] - scores[starts]) / (knots[ends] - knots[starts]))

    def _encode_values(self, values: Any, columns: Mapping[str, pd.Series]) -> Floats:
        if not self.levels:
            return _to_finite_matrix(self.expression.text, values, columns)
        codes, unique_values = pd.factorize(pd.Series(values), use_na_sentinel=False)
        labels = np.array([format_level(value) for value in unique_values.tolist()], dtype=str)
        if self.level_weights is not None:
            if self.new_level is not None and (other_levels := set(labels) - {self.new_level}):
                raise ValueError(
                    f"The model is adapted to {self.new_level!r}, but {self.expression.text!r} has "
                    f"{format_labels(sorted(other_levels))}. Use the original model "
                    "for other sites."
                )
            return np.tile(self.level_weights, (len(codes), 1))
        indicators = labels[:, None] == np.array(self.levels)
        if unknown_levels := sorted(set(labels[~indicators.any(axis=1)])):
            raise ValueError(
                f"{self.expression.text!r} was fitted with the levels "
                f"{format_labels(self.levels, 30)}, but has {format_labels(unknown_levels)}. "
                "Recode it, fit again with those subjects or, for a new site, use adapt_to_site."
            )
        return np.asarray(indicators[codes], dtype=float)

    def _check_row_independence(self, columns: Mapping[str, pd.Series], encoded: Floats) -> None:
        """Reject an expression whose value for a row changes when the row is evaluated alone."""
        probe_ranks = np.linspace(0, len(encoded) - 1, N_PROBE_ROWS).astype(int)
        sort_keys = [*encoded.T, *(columns[name].factorize(sort=True)[0] for name in columns)]
        for row in np.unique([np.argsort(key)[probe_ranks] for key in sort_keys]):
            try:
                with np.errstate(all="ignore"):
                    row_encoding = self.encode(
                        {name: columns[name].iloc[[row]] for name in columns}
                    )
            except LookupError, ValueError:
                row_encoding = np.full(1, np.nan)
            if not np.allclose(
                row_encoding, encoded[row], rtol=1e-9, atol=1e-12 * abs(encoded).max()
            ):
                raise _make_batch_statistic_error(self.expression)


def _make_batch_statistic_error(expression: Expression) -> ValueError:
    return ValueError(
        f"{expression.text!r} must be a function of one row of X, but depends on the other rows, "
        "so it would change with each batch of new subjects. Write the statistic as a number, "
        "as in I(age > 65), or use center() or scale(), which keep their training values."
    )


def _find_levels(expression: Expression, values: Any) -> tuple[str, ...]:
    """Return the levels with the reference first, or ``()`` if the factor is numeric."""
    name = expression.text
    if not isinstance(values, dict) and np.ndim(values) == 0:
        raise _make_batch_statistic_error(expression)
    if not isinstance(values, pd.Series | np.ndarray) or values.ndim > 1:
        return ()
    values = pd.Series(values)
    normalized_name = re.sub(r"^(within|between)\(|\)$|[\s_.-]", "", name.lower())
    is_code = CODE_COLUMN_PATTERN.fullmatch(normalized_name) is not None
    if not is_code:
        check_numeric_text(name, values)
        if is_numeric(values) and np.ptp(values.to_numpy(float, na_value=np.nan)) > 0:
            return ()
    distinct_values = values.factorize(sort=True)[1]
    if (n_distinct := len(distinct_values)) == 1:
        raise ValueError(
            f"The covariate {name!r} must vary, but is constant ({values.iloc[0]}). "
            "Remove it from the formula."
        )
    if is_numeric(values) and not (is_code and n_distinct > 2 and (values % 1 == 0).all()):
        return ()
    levels = tuple(dict.fromkeys(format_level(level) for level in distinct_values.tolist()))
    spellings = [level.strip().casefold() for level in levels]
    if (
        len(set(spellings)) < len(levels)
        and expression.is_column
        and values.dtype.name != "category"
    ):
        is_variant = pd.Index(spellings).duplicated(keep=False)
        raise ValueError(
            f"{name!r} has levels that differ only in case or spaces: "
            f"{format_labels(np.array(levels)[is_variant])}. Spell each in one way or, if they "
            f"do differ, fit with C({quote_name(name)})."
        )
    reference = values.name if name.startswith("C(") else None
    if reference is not None and format_level(reference) != levels[0]:
        raise ValueError(
            f"The reference in {name} must be one of the levels {format_labels(levels, 30)}."
        )
    return levels


def _to_finite_matrix(name: str, values: Any, columns: Mapping[str, pd.Series]) -> Floats:
    if isinstance(values, dict):  # a spline basis
        values = np.column_stack([values[key] for key in values if not str(key).startswith("__")])
    matrix = np.asarray(values, dtype=float)
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if len(invalid_rows := np.flatnonzero(~np.isfinite(matrix).all(axis=1))):
        labels = next(iter(columns.values())).index[invalid_rows]
        raise ValueError(
            f"{name!r} must be finite, but is not for {format_labels(labels)}. Correct it."
        )
    return matrix
