"""Set-up shared by the tests and the docstring examples."""

import matplotlib.pyplot as plt
import numpy as np
import pooch
import pytest
import xarray as xr

import fda_lib as fda

plt.switch_backend("agg")


@pytest.fixture
def cached_only(monkeypatch):
    """Skip a test of downloaded data, rather than access the network."""
    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", lambda *_: pytest.skip("not downloaded"))


@pytest.fixture(autouse=True)
def _examples(request, doctest_namespace, tmp_path):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("cached_only")
    doctest_namespace.update(fda=fda, np=np, xr=xr, directory=tmp_path)
    yield
    plt.close("all")
