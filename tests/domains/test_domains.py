"""Estimation on every type of domain, and properties specific to meshes and masks."""

import numpy as np
import pytest
import xarray as xr
from scipy import linalg

import fda_lib as fda
from builders import make_flat_mesh, make_inputs
from fda_lib.smoothing.graph import GraphSmoother


def make_domain_case(kind):
    """Return the coordinates, the estimator options and a smooth effect with range [-1, 1]."""
    unit_axis = np.linspace(0, 1, 12)
    if kind == "mesh":
        mesh = make_flat_mesh(16, 16)
        return mesh.coords, {"domain": mesh}, np.cos(mesh.vertices[:, 0] / 5)
    if kind == "volume":
        mask = np.linalg.norm(np.indices((10, 10, 10)) - 4.5, axis=0) < 4.5
        volume = fda.MaskedVolume(mask, np.diag([1.0, 1.0, 2.0, 1.0]))
        return (
            {"voxel": volume.coords["voxel"]},
            {"domain": volume},
            np.cos(np.nonzero(mask)[0] / 3),
        )
    axes = {
        "curve": {"s": np.linspace(0, 1, 60)},
        "panels": {"tract": ["a", "b"], "s": np.linspace(0, 1, 40)},
        "image": {"u": unit_axis, "s": unit_axis**2},
        "cylinder": {"u": unit_axis, "s": np.arange(12) / 12},
        "cube": {"u": unit_axis[::2], "v": unit_axis[::2], "s": unit_axis},
    }[kind]
    effect = np.broadcast_to(np.cos(2 * np.pi * axes["s"]), [len(a) for a in axes.values()])
    return axes, {"periodic": "s"} if kind == "cylinder" else {}, effect


@pytest.fixture(params=["curve", "panels", "image", "cylinder", "cube", "mesh", "volume"])
def domain_case(request):
    axes, options, effect = make_domain_case(request.param)
    rng = np.random.default_rng(0)
    x, truth = rng.normal(size=500), 0.4 * effect
    noise = rng.normal(size=(500, *effect.shape)) * np.sqrt(1 - truth**2)
    return *make_inputs(np.exp(np.multiply.outer(x, truth) + noise), axes, x=x), options, truth


def test_smoothing_reduces_squared_error(domain_case):
    X, Y, options, truth = domain_case
    errors = [
        (
            (
                fda.CopulaRegression(penalty=penalty, **options).fit(X[:150], Y[:150]).coef_[0]
                - truth
            )
            ** 2
        ).mean()
        for penalty in ("risk", "gcv", 0)
    ]
    assert max(errors[:2]) < 0.6 * errors[2]


def test_coef_is_invariant_to_monotone_transforms_and_input_order(domain_case):
    X, Y, options, _ = domain_case
    expected = fda.CopulaRegression(**options).fit(X, Y).coef_
    actual = fda.CopulaRegression(**options).fit(np.exp(X)[::-1], np.log(Y).T).coef_
    xr.testing.assert_allclose(actual.transpose(*expected.dims), expected, atol=1e-6)


def test_coef_is_nan_at_unobserved_locations(domain_case):
    X, Y, options, truth = domain_case
    missing = np.random.default_rng(1).random(truth.shape) < 0.1
    coef = fda.CopulaRegression(**options).fit(X, Y.where(~missing)).coef_[0].to_numpy()
    np.testing.assert_array_equal(np.isnan(coef), missing)
    assert np.nanmean((coef - truth) ** 2) < 0.05**2


def test_bands_have_nominal_coverage_and_preserve_coordinates(domain_case):
    X, Y, options, _ = domain_case
    bands = fda.SplitConformal(fda.CopulaRegression(**options)).fit(X[:300], Y[:300])
    band = bands.predict_band(X[300:])
    xr.testing.assert_equal(band["center"].coords.to_dataset(), Y[300:].coords.to_dataset())
    assert 0.8 < fda.metrics.covered(Y[300:], band).mean() < 0.97


def test_graph_smoother_matches_dense_eigendecomposition():
    mesh, kernel = make_flat_mesh(12, 10), fda.Matern()
    smoother = GraphSmoother(
        kernel.compute_spectral_density,
        np.array([4.0]),
        mesh.laplacian_weights,
        mesh.weights,
        2,
        np.ones(120),
    )
    laplacian_weights, mass = (
        mesh.laplacian_weights.toarray(),
        smoother.weights * mesh.weights.mean(),
    )
    laplacian_eigenvalues, eigenvectors = linalg.eigh(
        np.diag(laplacian_weights.sum(axis=1)) - laplacian_weights, np.diag(mass)
    )
    eigenvalues = (
        kernel.compute_spectral_density(16 * laplacian_eigenvalues, 2) / smoother._normalizers[0]
    )
    noise = np.random.default_rng(0).normal(size=120)
    expected = eigenvectors @ (
        eigenvalues / (eigenvalues + 0.5) * (eigenvectors.T @ (mass * noise))
    )
    actual = smoother.smooth(noise[None], np.array([0]), np.array([0.5]))[0]
    np.testing.assert_allclose(actual, expected, atol=0.01)


def fit_effect(mesh, effect, n=200, **options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    X, Y = make_inputs(np.outer(x, effect) + rng.normal(size=(n, len(effect))), mesh.coords, x=x)
    return fda.LinearRegression(domain=mesh, **options).fit(X, Y).coef_[0].to_numpy()


def test_mesh_smoothing_uses_geodesic_distance():
    flat_mesh = make_flat_mesh(61, 15)
    x, y, _ = flat_mesh.vertices.T
    folded_mesh = fda.Mesh(np.column_stack([abs(x - 30), y, 0.01 * x]), flat_mesh.faces)
    coef = fit_effect(folded_mesh, 1.0 * (x < 12), kernel=fda.Matern(4.0), penalty=1e-3)
    assert coef[x < 8].mean() > 0.9
    assert abs(coef[x > 48].mean()) < 0.02


def test_mesh_smoothing_preserves_focal_effect():
    mesh = make_flat_mesh(70, 70)
    focal_effect = 0.5 * np.exp(-(np.linalg.norm(mesh.vertices - [30, 30, 0], axis=1) ** 2) / 8)
    coef = fit_effect(mesh, focal_effect)
    assert coef[focal_effect.argmax()] > 0.35
    assert np.mean((coef - focal_effect) ** 2) < 0.1 / 200


def test_fit_accepts_degenerate_triangles_and_isolated_vertices():
    mesh = make_flat_mesh(15, 15)
    vertices = np.vstack([mesh.vertices, [50, 50, 0]])
    vertices[40] = vertices[41]
    coef = fit_effect(fda.Mesh(vertices, np.vstack([mesh.faces, [3, 3, 4]])), np.ones(226))
    np.testing.assert_allclose(coef[:225], 1, atol=0.1)


def test_smoothing_halves_squared_error_on_hippocampus():
    study = fda.simulate.hippocampus_cohort(n=200, density="1mm", random_state=0)
    fits = [
        fda.CopulaRegression(penalty=p, domain=study.domain).fit(study.X, study.Y)
        for p in ("risk", 0)
    ]
    smoothed_error, unsmoothed_error = (
        (fda.metrics.rmise(f.coef_, study.truth["coef"], study.domain) ** 2).sum() for f in fits
    )
    assert smoothed_error < 0.5 * unsmoothed_error


def test_region_means_are_invariant_to_mesh_subdivision():
    mesh = make_flat_mesh(9, 5)
    is_subdivided = mesh.vertices[mesh.faces][:, :, 0].max(axis=1) <= 4
    centroid_indices = 45 + np.arange(is_subdivided.sum())
    faces = [
        np.column_stack([mesh.faces[is_subdivided][:, [k, (k + 1) % 3]], centroid_indices])
        for k in range(3)
    ]
    vertices = np.vstack([mesh.vertices, mesh.vertices[mesh.faces[is_subdivided]].mean(axis=1)])
    for domain in (mesh, fda.Mesh(vertices, np.vstack([mesh.faces[~is_subdivided], *faces]))):
        values = xr.DataArray(domain.vertices[:, 0], domain.coords)
        regions = xr.full_like(values, "all", dtype=object)
        assert fda.metrics.region_means(values, regions, domain).item() == pytest.approx(4)


@pytest.mark.parametrize(("kind", "size"), [("mesh", 256), ("volume", 360)])
def test_domain_mismatch_error_reports_both_sizes(kind, size):
    axes, options, _ = make_domain_case(kind)
    X, Y = make_inputs(np.ones((9, 100)), dict.fromkeys(axes, range(100)), x=range(9))
    with pytest.raises(ValueError, match=rf"size {size}.*100"):
        fda.CopulaRegression(**options).fit(X, Y)
    with pytest.raises(ValueError, match="needs its geometry"):
        fda.CopulaRegression().fit(X, Y)


def test_p_value_rejects_different_affine():
    study = fda.simulate.skeleton_cohort(n=40, size=16, random_state=0)
    bands = fda.SplitConformal(fda.CopulaRegression(domain=study.domain)).fit(study.X, study.Y)
    with pytest.raises(ValueError, match="another mesh, mask or affine"):
        bands.p_value(study.X, study.Y.assign_coords(x=-study.Y["x"]))


@pytest.mark.parametrize("density", ["2mm", "1mm", "0p5mm", "15k"])
def test_template_area_is_consistent_across_densities(density):
    mesh, coords, _ = fda.datasets.load_hippocampus_template(density)
    left_area = mesh.weights[coords["hemisphere"] == "left"].sum()
    assert left_area == pytest.approx(mesh.weights.sum() / 2)
    assert left_area == pytest.approx(
        fda.datasets.load_hippocampus_template().mesh.weights.sum() / 2, 0.06
    )
