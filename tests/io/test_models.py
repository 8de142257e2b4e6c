import dataclasses
import json
import re
import shutil

import h5netcdf
import h5py
import numpy as np
import pytest
import xarray as xr
from sklearn.base import BaseEstimator

import fda_lib as fda
from fda_lib.design import factors
from fda_lib.io import model_codecs, model_schema
from fda_lib.marginals import quantile_table
from fda_lib.regression import operators
from saved_models import MODELS, SAVED_DIRECTORY, X, Y, compute_predictions, fit_model

UNSAVED_FIELDS = {"_training_digest", "row_ids", "lazy"}


@pytest.fixture(scope="module")
def saved_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    for name in MODELS:
        fda.save(fit_model(name), directory / f"{name}.nc", include_subjects=True)
    return {name: directory / f"{name}.nc" for name in MODELS}


def save_and_load(model, directory):
    fda.save(model, directory / "model.nc")
    return fda.load(directory / "model.nc")


def assert_same_state(actual, expected):
    """Compare every field, to detect any that the schema omits."""
    assert type(actual) is type(expected) or np.isscalar(expected)
    if isinstance(expected, xr.DataArray | xr.Dataset):
        xr.testing.assert_identical(actual, expected)
    elif dataclasses.is_dataclass(expected):
        for name in {field.name for field in dataclasses.fields(expected)} - UNSAVED_FIELDS:
            assert_same_state(getattr(actual, name), getattr(expected, name))
    elif isinstance(expected, BaseEstimator):
        assert_same_state(vars(actual), vars(expected))
    elif isinstance(expected, fda.Mesh | fda.MaskedVolume):
        assert_same_state(vars(actual), {name: vars(expected)[name] for name in vars(actual)})
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys() - UNSAVED_FIELDS
        for key in actual:
            assert_same_state(actual[key], expected[key])
    elif isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same_state(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_has_the_same_state_and_predictions(saved_files, name):
    loaded, model, covariates = fda.load(saved_files[name]), fit_model(name), MODELS[name][1]
    assert_same_state(loaded, model)
    xr.testing.assert_identical(
        compute_predictions(loaded, covariates), compute_predictions(model, covariates)
    )


@pytest.mark.parametrize(
    ("version", "name"),
    sorted((path.parent.name, path.stem) for path in SAVED_DIRECTORY.glob("*/*.nc")),
)
def test_a_released_file_gives_its_recorded_predictions(version, name):
    actual = compute_predictions(
        fda.load(SAVED_DIRECTORY / version / f"{name}.nc"), MODELS[name][1]
    )
    with np.load(SAVED_DIRECTORY / version / "predictions.npz") as expected:
        np.testing.assert_allclose(actual, expected[name], rtol=1e-6)


def test_a_loaded_band_checks_its_grid_and_levels():
    bands = fda.load(SAVED_DIRECTORY / "1/split.nc")
    with pytest.raises(ValueError, match=r"'s': 6.*'s': 5"):
        bands.p_value(X, Y[:, :5])
    with pytest.raises(ValueError, match="'control', 'patient'"):
        bands.predict_band(X.assign(group=1))


def test_an_irregular_design_and_stateful_transforms_are_restored(tmp_path):
    observations = Y.stack(observation=["subject", "s"]).reset_index("observation")
    covariates = X.assign(size=np.cos(np.arange(50)))
    model = fda.LinearRegression("cr(age, df=3) + poly(size, 2)")
    bands = fda.SplitConformal(model, 0.8).fit(covariates, observations)
    assert_same_state(save_and_load(bands, tmp_path), bands)


def test_a_file_opens_in_xarray_with_the_responses_dimensions(tmp_path):
    responses = Y.expand_dims(tract=["left", "right"], axis=1).rename(s="node")
    model = fda.CopulaRegression().fit(X, responses)
    fda.save(model, tmp_path / "model.nc")
    with xr.open_datatree(tmp_path / "model.nc") as tree:
        xr.testing.assert_equal(tree["coefficients/coefficient"], model.coef_)
        assert tree["latent_model/intercept"].dims == ("tract", "node")
        assert tree["latent_model/marginal/quantiles/values"].dims == ("tract", "node", "latent")


def test_a_model_on_string_dtype_panels_is_restored(tmp_path):
    responses = Y.expand_dims(metric=np.array(["fa", "md"], "T"))
    model = fda.CopulaRegression("age", penalty="gcv").fit(X, responses)
    assert_same_state(save_and_load(model, tmp_path), model)


@pytest.mark.parametrize("name", ["é mm/s", "latent", "intercept"])
def test_a_dimension_term_or_level_may_have_any_name(tmp_path, name):
    covariates = X.assign(group=X["group"] + "/" + name).rename(columns={"age": name})
    responses = Y.rename(s=name).rename(f"a/{name}").assign_attrs(units="years since baseline")
    bands = fda.SplitConformal(fda.CopulaRegression(), 0.8, groups="group")
    assert_same_state(save_and_load(bands.fit(covariates, responses), tmp_path), bands)


def list_records(codec):
    """Yield every record of the schema that is reachable from ``codec``."""
    if isinstance(codec, model_codecs.Record):
        yield codec
    members = [member for _, member in getattr(codec, "fields", {}).values()]
    members += [*getattr(codec, "records", {}).values(), getattr(codec, "codec", None)]
    for member in filter(None, members):
        yield from list_records(member)


@pytest.mark.parametrize("name", ["split", "gaussian"])
def test_renaming_every_class_and_attribute_changes_no_file(saved_files, monkeypatch, name):
    """A schema over other classes and attributes reads the file, and writes it back the same."""
    for k, record in enumerate(set(list_records(model_schema.ESTIMATORS))):
        fields = {key: (f"new_{old}", codec) for key, (old, codec) in record.fields.items()}
        monkeypatch.setattr(record, "cls", type(f"Renamed{k}", (), {}))
        monkeypatch.setattr(record, "fields", fields)
    tree = xr.load_datatree(saved_files[name])
    renamed = model_schema.decode_model(tree)
    assert type(renamed.new_model_).__name__.startswith("Renamed")
    xr.testing.assert_identical(model_schema.encode_model(renamed), tree)


@pytest.mark.parametrize("name", ["copula", "gaussian"])
def test_changing_a_module_constant_changes_no_prediction(saved_files, monkeypatch, name):
    covariates = X.assign(age=X["age"] + 5) if name == "copula" else MODELS[name][1]
    expected = compute_predictions(fit_model(name), covariates)
    monkeypatch.setattr(operators, "FOURIER_PRIOR_VARIANCE", 5.0)
    monkeypatch.setattr(factors, "TAIL_CHORD_WIDTH", 0.1)
    xr.testing.assert_identical(
        compute_predictions(fda.load(saved_files[name]), covariates), expected
    )


@pytest.mark.parametrize(
    ("name", "key"), [("copula", "tail_chord_width"), ("gaussian", "prior_variance")]
)
def test_loaded_model_uses_the_saved_constants(name, key):
    tree = model_schema.encode_model(fit_model(name))
    for node in tree.subtree:
        node.attrs.update({key: "0.1"} if key in node.attrs else {})
    covariates = X.assign(age=X["age"] + 5) if name == "copula" else MODELS[name][1]
    edited_predictions = compute_predictions(model_schema.decode_model(tree), covariates)
    assert not edited_predictions.equals(compute_predictions(fit_model(name), covariates))


def test_quantiles_on_another_latent_grid_are_converted_exactly_or_refused():
    def load_quantiles(grid, function):
        table = model_codecs.Document(quantiles=function(grid)[None], latent=grid)
        codec = model_codecs.QuantileTable()
        return codec.decode(codec.encode(table, model_codecs.Scope(None)))[0]

    def transform_nonlinearly(z):
        return np.maximum(z, 3 * z)

    actual = load_quantiles(np.linspace(-4, 4, 21), transform_nonlinearly)
    np.testing.assert_allclose(
        actual, transform_nonlinearly(quantile_table.LATENT_GRID), atol=1e-12
    )
    with pytest.raises(ValueError, match="latent grid of 50 points"):
        load_quantiles(np.linspace(-4, 4, 50), np.exp)


@pytest.mark.parametrize(
    ("group", "key"),
    [
        ("/", "level"),
        ("/regression", "gcv"),
        ("/regression/design", "means"),
        ("/regression/layout", "domain"),
        ("/regression/coefficients", "coefficient"),
        ("/regression/latent_model/marginal/quantiles", "latent"),
        ("/calibrations", "item_1"),
    ],
)
def test_error_names_the_missing_key(group, key):
    tree = model_schema.encode_model(fit_model("split"))
    del (tree[group].attrs if key in tree[group].attrs else tree[group])[key]
    with pytest.raises(ValueError, match=f"the key '{key}' is missing.*'{group}'"):
        model_schema.decode_model(tree)


def test_error_names_the_missing_format_1_field(tmp_path):
    path = shutil.copy(SAVED_DIRECTORY / "1/copula.nc", tmp_path)
    with h5netcdf.File(path, "a") as store:
        structure = json.loads(store.attrs["structure"])
        del structure["fields"]["indexed_by_"]
        store.attrs["structure"] = json.dumps(structure)
    with pytest.raises(ValueError, match="indexed_by"):
        fda.load(path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("np.log(age)", "np.load(age)", "may hold only arithmetic"),
        ("np.log(age)", "age.to_csv(age)", "may hold only arithmetic"),
        (" + np.log(age):C", " + np.load(age):C", "may hold only arithmetic"),
        ('^grid$|(?<=")Grid', "Popen", "Popen"),
    ],
)
def test_a_file_cannot_specify_executable_code(saved_files, tmp_path, version, old, new, message):
    source = SAVED_DIRECTORY / "1/copula.nc" if version == 1 else saved_files["copula"]
    pattern = old if new == "Popen" else re.escape(old)

    def edit_attributes(_, group):
        for key, value in group.attrs.items() if isinstance(group, h5py.Group) else ():
            if isinstance(value, str):
                group.attrs[key] = re.sub(pattern, new, value)

    with h5py.File(path := shutil.copy(source, tmp_path), "a") as store:
        edit_attributes("/", store)
        store.visititems(edit_attributes)
    with pytest.raises(ValueError, match=message):
        fda.load(path)


def test_saving_an_unloadable_model_preserves_the_existing_file(tmp_path):
    (path := tmp_path / "model.nc").write_text("old")
    with pytest.raises(ValueError, match=r"np\.cbrt\(age\).*column of X"):
        fda.save(fda.LinearRegression("np.cbrt(age)").fit(X, Y), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_newer_truncated_corrupt_or_oversized_file_is_refused(saved_files, tmp_path):
    path, contents = tmp_path / "model.nc", saved_files["copula"].read_bytes()
    path.write_bytes(contents[:5000])
    with pytest.raises(ValueError, match=r"model\.nc.*truncated"):
        fda.load(path)
    path.write_bytes(contents.replace(fit_model("copula").design_.means[:1].tobytes(), bytes(8)))
    with pytest.raises(ValueError, match="damaged"):
        fda.load(path)
    path.write_bytes(contents)
    with h5netcdf.File(path, "a") as store:
        store["design"].dimensions["huge"] = 2**45
        store["design"].create_variable("padding", ["huge"], float, chunks=(8,))
    with pytest.raises(ValueError, match="GB"):
        fda.load(path)
    with h5netcdf.File(path, "a") as store:
        store.attrs["fda_lib_format"] = 99
    with pytest.raises(ValueError, match=r"99.*Upgrade"):
        fda.load(path)
