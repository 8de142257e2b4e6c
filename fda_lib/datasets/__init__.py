"""Real data sets. Each one's ``credit`` says whom to cite."""

from fda_lib.datasets.tracts import load_als_tracts, load_lifespan_tracts

__all__ = ["load_als_tracts", "load_lifespan_tracts"]
