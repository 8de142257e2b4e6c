"""Estimation at each location separately."""
