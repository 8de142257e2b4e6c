"""Reproducing kernels, and the smoothers that they define on each domain."""
