"""Confidence bands, tests, and checks of the model."""
