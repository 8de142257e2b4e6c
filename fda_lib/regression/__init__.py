"""Regressions of curves on scalars and on curves."""
