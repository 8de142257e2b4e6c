"""Parsing of Wilkinson formulas into terms, with formulaic.

Wilkinson and Rogers (1973), Symbolic description of factorial models for analysis of variance,
Applied Statistics 22, 392-399.
"""

import re
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any

import pandas as pd
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from fda_lib.core.arrays import Ints
from fda_lib.design.expression import Expression
from fda_lib.inputs.covariates import is_numeric, quote_name, select_columns
from fda_lib.inputs.matching import is_subject_column

type Term = tuple[Expression, ...]

# A random effect as lme4 writes it, such as (1 | subject), at the start or after a + or a ~.
RANDOM_EFFECT = re.compile(r"(^|[+~])\s*\([^()|]*\|\|?\s*`?([^()|`]*?)`?\s*\)")


def parse_terms(formula: str | None, columns: Sequence[Any]) -> tuple[Term, ...]:
    """Return the terms other than the intercept. With no formula, each column is a term."""
    if formula is None:
        names = [str(name) for name in columns if name not in ("subject", "scan")]
        return tuple((Expression(name, (name,)),) for name in names)
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'age + sex', not {formula!r}.")
    return _parse_formula(formula)


@lru_cache(maxsize=64)
def _parse_formula(formula: str) -> tuple[Term, ...]:
    try:
        parsed_formula = Formula(RANDOM_EFFECT.sub(r"\1 1", formula))
        terms = [term.factors for term in getattr(parsed_formula, "rhs", parsed_formula)]
    except (FormulaicError, SyntaxError, AttributeError) as error:
        raise ValueError(
            f"Expected a formula such as 'age + sex', not {formula!r}. "
            "Arithmetic goes inside I(), as in I(age / 10)."
        ) from error
    expressions = (
        tuple(
            Expression(factor.expr, (factor.expr,))
            if factor.eval_method.value == "lookup"
            else Expression.from_code(factor.expr)
            for factor in term
            if factor.eval_method.value != "literal"
        )
        for term in terms
    )
    return tuple(term for term in expressions if term)


def remove_subject_terms(
    formula: str | None, terms: Sequence[Term], X: pd.DataFrame, subject_codes: Ints
) -> list[Term]:
    """Remove subject-identifier terms. Raise ValueError for a non-subject random effect."""

    def is_subject_identifier(name: str) -> bool:
        if name == "subject" or name not in X or subject_codes.max() + 1 == len(X):
            return name == "subject"
        column = select_columns(X, [name])[name]
        if is_numeric(column) and not is_subject_column(name):
            return False
        n_pairs = len(set(zip(column, subject_codes, strict=True)))
        return bool(n_pairs == column.nunique() == subject_codes.max() + 1)

    for _, name in RANDOM_EFFECT.findall(formula or ""):
        if not is_subject_identifier(name):
            raise ValueError(
                f"The only random effect is the subject's, (1 | subject), but {formula!r} has one "
                f"for {name!r}. To adjust for it, add C({quote_name(name)}) to the formula."
            )

    def is_subject_term(term: Term) -> bool:
        (text, variables), *other_factors = term
        is_factor = len(variables) == 1 and text in (variables[0], f"C({variables[0]})")
        return not other_factors and is_factor and is_subject_identifier(variables[0])

    return [term for term in terms if not is_subject_term(term)]


def check_formula_operators(formula: str, categorical: Container[str]) -> None:
    """Reject formula operators that resemble arithmetic but are set operations on terms.

    ``categorical`` holds the text of each categorical factor: only those can nest, as ``a / b``.
    """
    for symbol, left_terms, right_terms in _list_operations(formula):
        left_text, right_text = _format_arithmetic(left_terms), _format_arithmetic(right_terms)
        if symbol == "-" and right_terms == ("1",):
            raise ValueError(
                f"Every model has an intercept, so remove the 0 or - 1 from {formula!r}."
            )
        is_square = symbol in ("*", ":") and left_terms == right_terms
        if len(left_terms) == 1 and (symbol in ("**", "^") or is_square):
            raise ValueError(
                f"In a formula, {symbol} crosses terms, so {left_text}{symbol}{right_text} is only "
                f"{left_text}. For a curved trend use bs({left_text}, df=4); for the power itself, "
                f"I({left_text}**{2 if is_square else right_text})."
            )
        is_scaling = symbol in ("*", ":", "/") and any(map(_is_number, (*left_terms, *right_terms)))
        is_ratio = symbol == "/" and not any(
            factor in categorical for term in left_terms for factor in term.split(":")
        )
        is_difference = symbol == "-" and not set(left_terms) & set(right_terms)
        if is_scaling or is_ratio or is_difference:
            raise ValueError(
                f"In {formula!r}, {symbol} acts on terms and is not arithmetic. For arithmetic "
                f"write I({_format_arithmetic(left_terms[-1:]) if is_difference else left_text} "
                f"{symbol.replace(':', '*')} {right_text})."
            )


def _format_arithmetic(terms: Sequence[str]) -> str:
    """Format the sum of ``terms`` as one operand of a Python expression."""
    products = (
        " * ".join(f if "(" in f or _is_number(f) else quote_name(f) for f in term.split(":"))
        for term in terms
    )
    text = " + ".join(products)
    return f"({text})" if len(terms) > 1 or " * " in text else text


def _is_number(text: str) -> bool:
    return text.replace(".", "", 1).isdigit()


@lru_cache(maxsize=64)
def _list_operations(formula: str) -> list[tuple[str, tuple[str, ...], tuple[str, ...]]]:
    """List each binary operator of a valid formula, with the terms on its left and right."""
    operations, nodes = [], [DefaultFormulaParser().get_ast(RANDOM_EFFECT.sub(r"\1 1", formula))]
    for node in nodes:
        if isinstance(node, ASTNode):
            symbol, operands = node.operator.symbol, list(node.args)
            nodes += operands[-1:] if symbol == "~" else operands
            if len(operands) == 2 and symbol != "~":
                left_terms, right_terms = (
                    tuple(map(_format_term, operand.to_terms())) for operand in operands
                )
                operations.append((symbol, left_terms, right_terms))
    return operations


def _format_term(term: Any) -> str:
    return ":".join(sorted(factor.expr for factor in term.factors))
