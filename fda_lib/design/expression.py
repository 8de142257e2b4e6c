"""Evaluation of one factor of a formula, such as ``log(age)`` or ``bs(age, df=4)``."""

import ast
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.transforms.contrasts import TreatmentContrasts
from formulaic.utils.code import sanitize_variable_name, sanitize_variable_names
from formulaic.utils.sentinels import UNSET

from fda_lib.core.validation import format_labels


def _to_categorical(
    values: Any,
    contrasts: Any = None,
    *,
    levels: Sequence[Any] | None = None,
    reference: Any = None,
) -> pd.Series:
    """Implement ``C(...)``: categories with the reference level first."""
    if isinstance(contrasts, TreatmentContrasts):
        reference = None if contrasts.base is UNSET else contrasts.base
    elif contrasts is not None:
        raise ValueError("Levels are compared with a reference: use C(name, reference=level).")
    column = pd.Series(values).astype("category")
    categories = list(column.cat.categories)
    leading_levels = [*([] if reference is None else [reference]), *(levels or ())]
    return column.cat.set_categories(list(dict.fromkeys([*leading_levels, *categories]))).rename(
        reference
    )


STRATA = ("within", "between")
MODULES = ("np", "contr")
STATEFUL_TRANSFORMS = ("bs", "cr", "cs", "cc", "poly", "center", "scale", "standardize")
FUNCTIONS = {
    **TRANSFORMS,
    "C": _to_categorical,
    "abs": abs,
    **dict.fromkeys(STRATA, lambda values: values),  # identity; Design applies the stratum
    # bs clips new values to the training range. cr, cs and cc are centred, because every model has
    # an intercept.
    "bs": partial(TRANSFORMS["bs"], extrapolation="clip"),
    **{name: partial(TRANSFORMS[name], constraints="center") for name in ("cr", "cs", "cc")},
}
ALLOWED_CALLS = (
    *("C", "Treatment", "I", *STATEFUL_TRANSFORMS, *STRATA, "abs"),
    *("log", "log2", "log10", "exp", "np.log", "np.log1p", "np.log2", "np.log10", "np.exp"),
    *("np.sqrt", "np.abs", "np.sin", "np.cos", "np.minimum", "np.maximum", "contr.treatment"),
)
ALLOWED_NODES = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)
BITWISE_OPERATORS = (ast.BitAnd, ast.BitOr, ast.BitXor, ast.Invert, ast.LShift, ast.RShift)


class Expression(NamedTuple):
    """One factor of a formula, and the columns of X that it reads."""

    text: str
    variables: tuple[str, ...]

    @classmethod
    def from_code(cls, text: str) -> Expression:
        return cls(text, tuple(dict.fromkeys(_parse_code(text)[1].values())))

    @property
    def is_column(self) -> bool:
        return self.variables == (self.text,)

    @property
    def stratum(self) -> str | None:
        """``"within"`` or ``"between"`` if the expression calls that function, or else None."""
        if self.is_column or not any(stratum in self.text for stratum in STRATA):
            return None
        root = _parse_code(self.text)[0].body
        calls = [
            node
            for node in ast.walk(root)
            if isinstance(node, ast.Call) and ast.unparse(node.func) in STRATA
        ]
        if calls not in ([], [root]):
            raise ValueError(
                f"within() and between() must be the outermost call of a factor, as in "
                f"within(log(dose)), unlike {self.text!r}."
            )
        return ast.unparse(calls[0].func) if calls else None

    @property
    def is_elementwise(self) -> bool:
        """Whether the expression contains only allowlisted syntax, which is row-independent."""
        return self.is_column or all(map(_is_allowed_node, ast.walk(_parse_code(self.text)[0])))

    def evaluate(self, columns: Mapping[str, pd.Series], state: dict[str, Any]) -> Any:
        """Evaluate on ``columns``. Stateful transforms populate ``state`` on the first call."""
        if self.is_column:
            return columns[self.text]
        code, bitwise_operands = _compile_code(self.text)
        namespace = {**FUNCTIONS, "<state>": state}
        for name in self.variables:
            # Cast integer columns to float64 to avoid overflow, except for bitwise operands.
            is_cast = columns[name].dtype.kind == "i" and name not in bitwise_operands
            namespace[f"<{name}>."] = columns[name].astype(np.float64) if is_cast else columns[name]
        try:
            return eval(code, namespace)
        except (AttributeError, NameError, TypeError) as error:
            raise ValueError(f"Cannot evaluate {self.text!r} in the formula: {error}") from error


def _parse_code(text: str) -> tuple[ast.Expression, dict[ast.Name, str]]:
    """Return the syntax tree, and the column that each of its variable nodes reads.

    A name is a function only where it is called, so a column can be named ``scale`` or ``exp``.
    """
    aliases: dict[str, str] = {}
    tree = ast.parse(sanitize_variable_names(text, {}, aliases), mode="eval")
    functions, variables = set(), {}
    for node in ast.walk(tree):  # parents come before their children
        match node:
            case ast.Call(func=ast.Name() as function):
                functions.add(function)
            case ast.Attribute(value=ast.Name(id=name) as module) if name in MODULES:
                functions.add(module)
            case ast.Name(id=name) if node not in functions:
                variables[node] = aliases.get(name, name)
                # formulaic gives a repeated backticked name a random alias.
                node.id = sanitize_variable_name(variables[node], {}, reserved_names=())
    return tree, variables


@lru_cache(maxsize=256)
def _compile_code(text: str) -> tuple[CodeType, frozenset[str]]:
    """Return the code object, and the columns that are operands of a bitwise operator."""
    tree, variables = _parse_code(text)
    bitwise_operands = set()
    for node in list(ast.walk(tree)):
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in STATEFUL_TRANSFORMS:
                # Saved models key each transform's state by this text.
                lookup = ast.Attribute(ast.Name("<state>"), "setdefault")
                state = ast.Call(lookup, [ast.Constant(ast.unparse(node)), ast.Dict()])
                node.keywords.append(ast.keyword("_state", state))
            case ast.BinOp(op=op) | ast.UnaryOp(op=op) if isinstance(op, BITWISE_OPERATORS):
                operands = ast.iter_child_nodes(node)
                bitwise_operands |= {variables[o] for o in operands if o in variables}
    for variable, name in variables.items():
        variable.id = f"<{name}>."  # not an identifier, so it cannot shadow a function
    code = compile(ast.fix_missing_locations(tree), "<formula>", "eval")
    return code, frozenset(bitwise_operands)


def _is_allowed_node(node: ast.AST) -> bool:
    if isinstance(node, ast.Call | ast.Attribute):
        return ast.unparse(node.func if isinstance(node, ast.Call) else node) in ALLOWED_CALLS
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):  # reject nested exponents
        return not any(isinstance(child, ast.Pow) for child in ast.walk(node.right))
    return isinstance(node, ALLOWED_NODES) and not isinstance(node, ast.MatMult)


def check_formula_allowlist(expression: Expression) -> None:
    """Raise ValueError unless ``expression`` uses only ALLOWED_NODES and ALLOWED_CALLS."""
    if not expression.is_elementwise:
        raise ValueError(
            f"A saved formula may hold only arithmetic and {format_labels(ALLOWED_CALLS, 30)}, "
            f"unlike {expression.text!r}. Compute it as a column of X instead."
        )


def check_python_operators(expression: Expression, columns: Mapping[str, pd.Series]) -> None:
    """Reject ``^`` on numbers and ``+`` on Booleans, which Python reads as logical operators."""
    if expression.is_column:
        return
    tree, variables = _parse_code(expression.text)
    for variable, name in variables.items():
        variable.id = name if name.isidentifier() else f"`{name}`"

    def is_boolean(operand: ast.expr) -> bool:
        values = Expression.from_code(f"I({ast.unparse(operand)})").evaluate(columns, {})
        return bool(np.asarray(values).dtype == bool)

    for node in ast.walk(tree):
        match node:
            case ast.BinOp(left, ast.BitXor(), right) if not is_boolean(right):
                raise ValueError(
                    f"In {expression.text!r}, ^ is exclusive or. For a power, write "
                    f"I({ast.unparse(left)}**{ast.unparse(right)})."
                )
            case ast.BinOp(left, ast.Add(), right) if is_boolean(left) and is_boolean(right):
                raise ValueError(
                    f"In {expression.text!r}, + between Booleans is logical or. Write | for that, "
                    "or multiply each operand by 1 to count them."
                )
