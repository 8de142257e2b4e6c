import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_flat_mesh, make_inputs


def run_permutation_test(shifts, axes, **options):
    """Test a covariate whose effect is ``shifts``, with negligible noise where that is not 0."""
    age = np.linspace(-1, 1, 60)
    noise = np.random.default_rng(0).normal(size=(60, *np.shape(shifts)))
    X, Y = make_inputs(noise + np.multiply.outer(age, shifts), axes, age=age)
    return fda.permutation_test(fda.LinearRegression(**options), X, Y, "age", 999)


def test_clusters_are_split_by_sign_and_by_panel():
    shifts = np.array([[0, 3, 9, 3, -9, -3], [9, 3, 0, 0, 0, 0]])
    test = run_permutation_test(shifts, {"tract": ["a", "b"], "node": np.arange(6) * 2.0})
    regions = xr.DataArray(list("xxyyzz"), {"node": test["node"]})[::-1]
    table = fda.find_clusters(test, regions=regions, p_value="p_corrected", alpha=0.002)
    expected = {
        "tract": ["a", "a", "b"],
        "n_locations": [3, 2, 2],
        "extent": [6.0, 4.0, 4.0],
        "peak_statistic": test["statistic"].values[[0, 0, 1], [2, 4, 0]],
        "peak_node": [4.0, 8.0, 0.0],
        "regions": ["y, x", "z", "x"],
        "p_value": 0.001,
    }
    index = pd.RangeIndex(1, 4, name="cluster")
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected, index))


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [2, 1]), ({"periodic": "s"}, [3]), ({"panels": "s"}, [1, 1, 1])]
)
def test_clusters_use_the_periods_and_panels_of_the_model(options, expected):
    test = run_permutation_test([9, 9, 0, 0, 0, 9], None, **options)
    assert fda.find_clusters(test, alpha=0.002)["n_locations"].tolist() == expected


def test_mesh_clusters_have_an_area_and_a_position():
    mesh, shifts = make_flat_mesh(4, 4), np.zeros(16)
    shifts[[5, 6]] = 3, 9
    test = run_permutation_test(shifts, mesh.coords, domain=mesh)
    test = test.assign_coords(subfield=("vertex", ["CA1"] * 8 + ["CA2"] * 8))
    (cluster,) = fda.find_clusters(test, mesh, "subfield", alpha=0.002).itertuples()
    assert (cluster.peak_vertex, cluster.peak_x, cluster.peak_y) == (6, 1, 2)
    assert (cluster.extent, cluster.regions) == (pytest.approx(2), "CA1")
    with pytest.raises(ValueError, match="domain="):
        fda.find_clusters(test)


def test_volume_clusters_are_in_millimetres():
    volume, shifts = fda.MaskedVolume(np.ones((3, 2, 2)), np.diag([2.0, 3, 4, 1])), np.zeros(12)
    shifts[11] = 9
    test = run_permutation_test(shifts, {"voxel": np.arange(12)}, domain=volume)
    table = fda.find_clusters(test, volume, alpha=0.002)
    np.testing.assert_allclose(table[["extent", "peak_x", "peak_y", "peak_z"]], [[24, 4, 3, 4]])


def test_no_cluster_gives_an_empty_table_and_invalid_options_raise():
    test = run_permutation_test(np.zeros(5), None)
    table = fda.find_clusters(test, regions="s", alpha=0.002)
    assert table.empty
    assert {"extent", "peak_s", "regions", "p_value"} <= set(table)
    with pytest.raises(ValueError, match="regions must be one of 's'"):
        fda.find_clusters(test, regions="subfield")
    with pytest.raises(ValueError, match="p_value must be one of"):
        fda.find_clusters(test, p_value="p_global")
    with pytest.raises(TypeError, match="permutation_test returns"):
        fda.find_clusters(test["p_tfce"])
