"""How curves and images depend on covariates, and what is normal for one person."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from fda_lib import datasets, metrics, simulate
from fda_lib.conformal import SplitConformal
from fda_lib.inputs.study import Study
from fda_lib.inputs.subjects import align
from fda_lib.kernels import Gaussian, Matern
from fda_lib.regression import CopulaRegression, LinearRegression

if TYPE_CHECKING:
    from fda_lib import plot

__all__ = [
    "CopulaRegression",
    "Gaussian",
    "LinearRegression",
    "Matern",
    "SplitConformal",
    "Study",
    "align",
    "datasets",
    "metrics",
    "plot",
    "simulate",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # matplotlib is slow to import, and a fit does not need it
        return import_module("fda_lib.plot")
    raise AttributeError(f"module 'fda_lib' has no attribute {name!r}")
