"""Ranks, normal scores and quantile functions."""
