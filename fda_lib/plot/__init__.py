"""Figures. Each function takes matplotlib axes, or makes them, and returns them."""

from fda_lib.plot.lines import band, coefficients, curves

__all__ = ["band", "coefficients", "curves"]
