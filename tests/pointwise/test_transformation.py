import numpy as np

import fda_lib as fda
from builders import make_inputs


def estimate_group_difference(values):
    groups = np.repeat(["a", "b"], len(values) // 2)
    return fda.CopulaRegression(penalty=0).fit(*make_inputs(values, group=groups)).coef_


def test_small_groups_that_are_separated_keep_their_normal_scores():
    """One of 6,435 random splits of 16 subjects separates them. Its coefficient is at most 2."""
    values = np.tile(np.arange(16.0)[:, None], 2)
    np.testing.assert_allclose(estimate_group_difference(values), 2 * np.sqrt(2 / np.pi), rtol=0.05)


def test_transformation_removes_the_bias_of_normal_scores_under_a_strong_factor():
    latent = np.random.default_rng(0).normal(size=(200, 20)) + np.repeat([0, 4], 100)[:, None]
    estimate = estimate_group_difference(np.exp(latent)).mean()
    np.testing.assert_allclose(estimate, 4 / np.sqrt(1 + 4), rtol=0.02)
