"""Simulated studies, each with the truth that it was drawn from."""

from fda_lib.simulate.dti import dti_cohort
from fda_lib.simulate.thesis import thesis_design

__all__ = ["dti_cohort", "thesis_design"]
