"""Timings and long Monte Carlo studies. Run one with ``python -m benchmarks.<name>``."""
