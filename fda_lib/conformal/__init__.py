"""Prediction bands for whole curves, with a finite-sample guarantee."""

from fda_lib.conformal.cross import CrossConformal
from fda_lib.conformal.split import SplitConformal

__all__ = ["CrossConformal", "SplitConformal"]
