import numpy as np
import pytest

from fda_lib.inference.sign_matrix import multiply_signs, pack_signs


@pytest.mark.parametrize("n_subjects", [1, 7, 32, 33, 203])
@pytest.mark.parametrize(
    ("shape", "n_resamples"), [((0,), 3), ((1,), 1), ((16,), 9), ((7, 5), 300)]
)
def test_product_equals_the_dense_product(shape, n_subjects, n_resamples):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(*shape, n_subjects))
    is_positive = rng.random((n_subjects, n_resamples)) < 0.5
    actual = multiply_signs(values, pack_signs(is_positive))
    np.testing.assert_allclose(actual, values @ np.where(is_positive, 1, -1), atol=1e-4)


def test_nan_affects_only_its_own_row():
    values = np.ones((40, 50))
    values[3, 20] = np.nan
    expected = np.where(np.arange(40) == 3, np.nan, 50)
    actual = multiply_signs(values, pack_signs(np.ones((50, 1), bool)))
    np.testing.assert_array_equal(actual[:, 0], expected)


@pytest.mark.parametrize("n_subjects", [32, 65])
def test_signs_of_another_number_of_subjects_are_rejected(n_subjects):
    with pytest.raises(ValueError, match=f"64 bits for {n_subjects} subjects"):
        multiply_signs(np.ones((2, n_subjects)), pack_signs(np.ones((50, 3), bool)))
