import hashlib
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

import fda_lib as fda
from fda_lib.datasets.download import fetch_file

CONTENT = b"1,2,3"
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FDA_LIB_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def server_url(tmp_path):
    (tmp_path / "source.csv").write_bytes(CONTENT)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/source.csv"
        server.shutdown()


@pytest.fixture
def unreachable_url():
    with socket.socket() as bound_socket:  # bound, but not listening
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}/source.csv"


def test_fetch_file_cache_hit_needs_no_network_or_write_access(
    cache_directory, server_url, unreachable_url
):
    assert fetch_file("a.csv", server_url, SHA256) == cache_directory / "a.csv"
    cache_directory.chmod(0o555)
    assert fetch_file("a.csv", unreachable_url, SHA256).read_bytes() == CONTENT


def test_fetch_file_connection_error_reports_url_checksum_and_path(
    cache_directory, unreachable_url
):
    with pytest.raises(OSError, match="FDA_LIB_DATA") as error:
        fetch_file("a.csv", unreachable_url, SHA256)
    assert all(
        substring in str(error.value)
        for substring in (unreachable_url, SHA256, str(cache_directory / "a.csv"))
    )


def test_fetch_file_discards_download_with_wrong_checksum(cache_directory, server_url):
    with pytest.raises(OSError, match="could not be downloaded"):
        fetch_file("a.csv", server_url, "0" * 64)
    assert not list(cache_directory.iterdir())


def test_fetch_file_does_not_overwrite_existing_file(cache_directory, server_url):
    cache_directory.mkdir()
    (cache_directory / "a.csv").write_text("user data")
    with pytest.raises(OSError, match="is not the expected file"):
        fetch_file("a.csv", server_url, SHA256)
    assert (cache_directory / "a.csv").read_text() == "user data"


def test_ms_tracts_match_published_counts(cached_only):
    study = fda.datasets.fetch_ms_tracts("right corticospinal")
    assert dict(study.Y.sizes) == {"scan": 382, "node": 55}
    baseline = study.X[study.X["visit"] == 1]
    assert baseline["group"].value_counts().to_dict() == {"MS": 100, "control": 42}
    assert (study.X["pasat"].isna() == (study.X["group"] == "control")).all()
    assert fda.CopulaRegression("group + sex").fit(study.X, study.Y).n_subjects_ == 142


def test_fetch_ms_tracts_rejects_unknown_tract():
    with pytest.raises(ValueError, match="'corpus callosum'"):
        fda.datasets.fetch_ms_tracts("fornix")


def test_surface_values_are_in_mesh_vertex_order(cached_only):
    expected_shapes = {
        fda.datasets.fetch_thalamus: (138, 7768),
        fda.datasets.fetch_hippocampus: (22, 14524),
    }
    for fetch_study, shape in expected_shapes.items():
        study = fetch_study()
        assert study.Y.shape == shape
        # Values in another order than the mesh's would be uncorrelated across edges.
        edge_values = study.Y.mean("subject").values[study.domain.faces[:, :2]]
        assert np.corrcoef(edge_values.T)[0, 1] > 0.9


def test_spanish_electricity_corrects_swapped_dates(cached_only):
    price = fda.datasets.fetch_spanish_electricity()["price"]
    assert price.shape == (1461, 24)
    assert price.mean("hour").to_series().autocorr() > 0.85  # 0.74 without the correction
    assert fda.datasets.fetch_graz_pm10().shape == (182, 48)


def test_cortical_thickness_cohorts_have_unique_subjects_and_the_same_regions(cached_only):
    fcon1000, openneuro = map(fda.datasets.fetch_cortical_thickness, ("fcon1000", "openneuro"))
    assert fcon1000.X["split"].value_counts().to_dict() == {"train": 536, "test": 523}
    assert fcon1000.X["site"].nunique() == 21
    assert int(fcon1000.Y.isnull().sum()) == 2
    assert openneuro.Y.shape == (openneuro.X.index.nunique(), 148) == (518, 148)
    assert set(openneuro.Y["region"].values) == set(fcon1000.Y["region"].values)
    assert int(openneuro.Y.isnull().sum()) == 1
    assert fda.datasets.fetch_cortical_thickness(measure="volume").Y.shape == (1059, 15)
