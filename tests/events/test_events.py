from itertools import groupby

import numpy as np
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_flat_mesh, make_inputs
from fda_lib.events import Band, ContrastSet, ExcursionSet, ExtremalSet, LevelSet


@pytest.fixture
def Y():
    return make_inputs(np.random.default_rng(0).normal(size=(200, 12)).round(1))[1]


def test_events_match_their_definitions(Y):
    y, slope = Y.values, Y["s"] - 0.51
    longest_runs = np.array(
        [max([len(list(g)) for k, g in groupby(row > 0) if k] or [0]) for row in y]
    )
    expected = {
        LevelSet(0.5, 1 / 3): (y > 0.5).sum(1) <= 4,
        LevelSet(0.5, 1 / 3, at_least=True): (y > 0.5).sum(1) >= 4,
        LevelSet(-0.5, 0.25, "below"): (y < -0.5).sum(1) <= 3,
        LevelSet(-0.5, 0.25, "below", at_least=True): (y < -0.5).sum(1) >= 3,
        ExtremalSet(1.5): y.max(1) > 1.5,
        ExcursionSet(0, 0.25): longest_runs >= 3,
        ContrastSet(slope[::-1], 0.02): (y * slope.values).mean(1) > 0.02,
        Band(-2, 1.5 + slope): ((y >= -2) & (y <= 1.5 + slope.values)).all(1),
        ~ExtremalSet(1) | (lambda c: c.mean("s") > 0): (y.max(1) <= 1) | (y.mean(1) > 0),
    }
    for event, outcomes in expected.items():
        assert 0 < outcomes.mean() < 1
        np.testing.assert_array_equal(event(Y), outcomes)
    shuffled_Y = Y[:, np.random.default_rng(0).permutation(12)]
    np.testing.assert_array_equal(ExcursionSet(0, 0.25)(shuffled_Y), longest_runs >= 3)


def test_level_set_weights_locations_by_length_and_area():
    nonuniform_Y = make_inputs(np.array([[1.0, 1, 1, 0, 0]]), {"s": [0, 0.01, 0.02, 0.5, 1]})[1]
    assert LevelSet(0.5, 0.3)(nonuniform_Y).item()
    uniform_mesh = make_flat_mesh(5, 2)
    mesh = fda.Mesh(uniform_mesh.vertices ** [3, 1, 1], uniform_mesh.faces)
    Y = xr.DataArray([uniform_mesh.vertices[:, 0] < 3], dims=("subject", "vertex")) * 1.0
    assert LevelSet(0.5, 0.35)(Y, mesh).item()
    assert not LevelSet(0.5, 0.35)(Y, uniform_mesh).item()


def test_event_returns_nan_for_unobserved_curve(Y):
    Y[0] = np.nan
    assert LevelSet(0, 0.5)(Y).isnull().values.tolist() == [True] + [False] * 199


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (LevelSet(0, 30), "from 0 to 1"),
        (ExtremalSet(0, "over"), "'above', 'below'"),
        (ExtremalSet(xr.DataArray([1, 2], dims="s")), "on the locations"),
        (fda.events.Where(lambda y: y.max() > 0), "one value for each"),
    ],
)
def test_invalid_event_raises_descriptive_error(Y, event, message):
    with pytest.raises(ValueError, match=message):
        event(Y)
