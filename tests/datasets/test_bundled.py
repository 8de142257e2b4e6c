import pytest

import fda_lib as fda


def test_lifespan_tracts_match_published_values():
    study = fda.datasets.load_lifespan_tracts()
    assert list(study.X.index) == list(study.Y["subject"])
    assert study.X.isna().sum().to_dict() == {"age": 0, "sex": 1, "iq": 14}
    assert study.Y.sel(tract="Callosum Forceps Minor").notnull().all()
    first_value = study.Y.sel(subject="subject_000", tract="Left Thalamic Radiation", node=0)
    assert float(first_value) == pytest.approx(0.183053140307)


def test_als_tracts_have_nan_scores_for_controls():
    study = fda.datasets.load_als_tracts(["fa", "md"])
    assert study.Y.dims == ("subject", "metric", "tract", "node")
    assert float(study.Y.sel(metric="fa").isnull().mean()) == pytest.approx(0.027, abs=5e-4)
    assert (study.X["alsfrs"].isna() == (study.X["group"] == "CTRL")).all()
