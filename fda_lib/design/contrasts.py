"""Parsing of contrasts: terms, whole factors and linear combinations of terms."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints

from fda_lib.core.arrays import Floats
from fda_lib.core.validation import format_labels
from fda_lib.design.matrix import Design

type Terms = str | Sequence[str] | Mapping[str, str] | None


def parse_contrasts(design: Design, terms: Terms) -> tuple[list[str], Floats]:
    """Return names and (contrast, column) weights. ``terms=None`` selects every term."""
    if terms is None:
        return list(design.terms), np.eye(len(design.terms), len(design.means))
    texts = [terms] if isinstance(terms, str) else terms
    texts_by_name = texts if isinstance(texts, Mapping) else dict(zip(texts, texts, strict=True))
    weights_by_name: dict[str, Floats] = {}
    for name, text in texts_by_name.items():
        matching_terms = _find_terms(design, text)
        if len(matching_terms) > 1 or (matching_terms and name == text):
            weights_by_name |= {term: _parse_combination(design, term) for term in matching_terms}
        else:
            weights_by_name[name] = _parse_combination(
                design, matching_terms[0] if matching_terms else text
            )
    return list(weights_by_name), np.array(list(weights_by_name.values())).reshape(
        len(weights_by_name), len(design.means)
    )


def _find_terms(design: Design, text: str) -> list[str]:
    """Return the terms of the factor or interaction whose expression or variables are ``text``."""
    if text in design.terms:
        return [text]
    requested_factors = sorted(factor_name.strip(" `") for factor_name in text.split(":"))

    def list_aliases(name: str) -> list[list[str]]:
        expressions = [design.factors[factor].expression for factor, _ in design.terms[name]]
        return [
            sorted(expression.text for expression in expressions),
            sorted("".join(expression.variables) for expression in expressions),
        ]

    return [name for name in design.terms if requested_factors in list_aliases(name)]


def _parse_combination(design: Design, text: str) -> Floats:
    """Return the weights of a linear combination of terms. A reference level counts as zero."""
    reference_terms = [
        f"{factor.stem}[{factor.levels[0]}]" for factor in design.factors.values() if factor.levels
    ]
    names = list(dict.fromkeys([*design.terms, *reference_terms]))
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "$^"
    substituted_text = re.sub(pattern, lambda match: f" t{names.index(match[0])} ", text)
    try:
        constraints = LinearConstraints.from_spec(
            substituted_text, [f"t{k}" for k in range(len(names))]
        )
        (weights,), (offset,) = constraints.constraint_matrix, constraints.constraint_values
    except FormulaicError, KeyError, RuntimeError, ValueError:
        weights, offset = np.zeros(len(names)), 0
    weights = weights[: len(design.terms)]
    if offset or not weights.any():
        raise ValueError(
            f"Expected a term, a factor or a difference such as 'group[B] - group[A]', not "
            f"{text!r}. The model's terms are {format_labels(design.terms, 30)}."
        )
    return np.pad(weights.astype(float), (0, design.n_nuisance_columns))
