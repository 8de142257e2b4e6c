"""Formulas, factors, design matrices and contrasts."""
