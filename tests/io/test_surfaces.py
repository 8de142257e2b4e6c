import struct

import nibabel
import numpy as np
import pytest
import xarray as xr
from nibabel import freesurfer

import fda_lib as fda
from builders import make_flat_mesh
from image_builders import save_gifti, save_mesh

VALUES = np.random.default_rng(0).random((3, 2, 6), np.float32)  # subject, hemisphere, vertex
IDS = ["007", "7", "A7"]
WRITERS = {
    "{}h.thickness": freesurfer.write_morph_data,
    "{}h.area.mgz": lambda path, y: nibabel.save(
        nibabel.MGHImage(y[:, None, None], np.eye(4)), path
    ),
    "{}h.area.nii.gz": lambda path, y: nibabel.save(
        nibabel.Nifti1Image(y.reshape((3, 1, 2), order="F"), np.eye(4)), path
    ),
    "{}h.shape.gii": lambda path, y: save_gifti(path, y[:, None]),
    "{}h.thick.raw": lambda path, y: y.tofile(path),
}


@pytest.fixture(params=WRITERS)
def pattern(request, tmp_path):
    for subject, hemispheres in zip(IDS, VALUES, strict=True):
        (tmp_path / subject).mkdir()
        for side, values in zip("lr", hemispheres, strict=True):
            WRITERS[request.param](tmp_path / subject / request.param.format(side), values)
    return tmp_path / "{subject}" / request.param.format("?")


def get_structure(path):
    return nibabel.load(path).meta["AnatomicalStructurePrimary"]


def test_hemispheres_are_joined_for_each_subject(pattern):
    Y = fda.io.read_surfaces(pattern)
    np.testing.assert_array_equal(Y.sel(subject=IDS), VALUES.reshape(3, 12))
    assert Y["hemisphere"].values.tolist() == ["left"] * 6 + ["right"] * 6
    assert "session" not in Y.coords


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_error_names_the_empty_or_truncated_file(pattern, fraction):
    path = sorted((pattern.parents[1] / "7").iterdir())[0]
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"7/{path.name}"):
        fda.io.read_surfaces(pattern)


def test_error_names_the_subject_with_a_missing_hemisphere(pattern):
    next((pattern.parents[1] / "A7").iterdir()).unlink()
    with pytest.raises(ValueError, match="'A7' has one"):
        fda.io.read_surfaces(pattern)


def test_hemispheres_in_different_orders_are_paired(tmp_path):
    paths = [
        save_gifti(tmp_path / f"sub-{k}_hemi-{side}.gii", [k])
        for k, side in zip([1, 2, 2, 1], "LLRR", strict=True)
    ]
    assert fda.io.read_surfaces(paths).values.tolist() == [[1, 1], [2, 2]]


def test_volume_is_not_a_surface(tmp_path):
    nibabel.save(nibabel.Nifti1Image(np.ones((2, 2, 2)), np.eye(4)), tmp_path / "sub-1.nii.gz")
    with pytest.raises(ValueError, match="Use read_volumes"):
        fda.io.read_surfaces(tmp_path / "sub-1.nii.gz")


def test_mesh_arrays_are_found_by_intent(tmp_path):
    mesh = make_flat_mesh(3, 2)
    path = save_mesh(tmp_path / "a.surf.gii", mesh.vertices, mesh.faces)
    np.testing.assert_array_equal(fda.io.read_mesh(path).faces, mesh.faces)


@pytest.mark.parametrize("indices", [(1, 2, 3), (7, 2, 5)])
def test_annot_with_a_sparse_colour_table(tmp_path, indices):
    colours = [20, 10, 30, 0, 15]  # B, A, C, unlabelled, and a colour that the table lacks
    content = struct.pack(">11i", 5, *np.column_stack([range(5), colours]).ravel())
    content += struct.pack(">4i2si", 1, -2, 8, 2, b"x", 3)
    for index, name, red in zip(indices, [b"A", b"B", b"C"], [10, 20, 30], strict=True):
        content += struct.pack(">2i2s4i", index, 2, name, red, 0, 0, 0)
    (tmp_path / "lh.atlas.annot").write_bytes(content)
    assert fda.io.read_labels(tmp_path / "lh.atlas.annot").values.tolist() == [*"BAC", "", ""]


@pytest.mark.parametrize("indices", [[2, 1, 0, 3], [0, 1, 3]])
def test_reordered_vertices_are_not_written(tmp_path, indices):
    result = xr.DataArray([0.0, 1, 2, 3], {"vertex": range(4)})
    with pytest.raises(ValueError, match="reordered or some are omitted"):
        fda.io.write_surface(result[indices], tmp_path / "a.shape.gii")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "metadata", "expected"),
    [
        ("sub-1_hemi-R.gii", {}, "CortexRight"),
        ("sub-1_hemi-R_label-hipp_thickness.gii", {}, "HippocampusRight"),
        ("sub-1.gii", {"AnatomicalStructurePrimary": "ThalamusLeft"}, "ThalamusLeft"),
        ("sub-1.gii", {"AnatomicalStructurePrimary": "Cerebellum"}, "Cerebellum"),
        ("sub-1.gii", {}, "Other"),
    ],
)
def test_written_gifti_has_the_input_structure(tmp_path, name, metadata, expected):
    Y = fda.io.read_surfaces(save_gifti(tmp_path / name, [1, 2], **metadata))
    fda.io.write_surface(Y.mean("subject"), tmp_path / "out.shape.gii")
    assert get_structure(tmp_path / "out.shape.gii") == expected


def test_band_keeps_the_structure_and_starts_with_the_estimate(tmp_path):
    mesh, rng = make_flat_mesh(3, 2), np.random.default_rng(0)
    for k in range(12):
        rng.random(6, "f4").tofile(tmp_path / f"{k}_thick_49.raw")
    Y = fda.io.read_surfaces(tmp_path / "{subject}_thick_49.raw")
    X = xr.DataArray(rng.random(12), {"subject": Y["subject"]}).to_dataframe("age")
    band = fda.confidence_band(fda.LinearRegression(domain=mesh), X, Y)
    fda.io.write_surface(band, path := tmp_path / "out.shape.gii")
    assert get_structure(path) == "ThalamusRight"
    first_array = nibabel.load(path).darrays[0]
    assert first_array.meta["Name"] == "estimate age"
    np.testing.assert_allclose(first_array.data, band["estimate"].squeeze(), rtol=1e-6)


@pytest.mark.parametrize(
    ("hemispheres", "name"), [(["left", "right"], "a.gii"), (["lateral", "left"], "{hemi}.gii")]
)
def test_duplicate_output_paths_are_rejected(tmp_path, hemispheres, name):
    result = xr.DataArray([0.0, 1.0], {"hemisphere": ("vertex", hemispheres)}, "vertex")
    with pytest.raises(ValueError, match="Two outputs"):
        fda.io.write_surface(result, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_hemisphere_dimension_writes_two_files(tmp_path):
    result = xr.DataArray(VALUES[0], {"hemisphere": ["lh", "rh"]}, ("hemisphere", "vertex"))
    fda.io.write_surface(result, tmp_path / "{hemi}.shape.gii", structure="putamen")
    assert get_structure(tmp_path / "R.shape.gii") == "PutamenRight"
    np.testing.assert_array_equal(nibabel.load(tmp_path / "R.shape.gii").agg_data(), VALUES[0, 1])


@pytest.mark.filterwarnings("ignore:.*[Zz]arr")
def test_response_round_trips_through_zarr(tmp_path):
    pytest.importorskip("zarr")
    for subject, values in zip(IDS, VALUES[:, 0], strict=True):
        freesurfer.write_morph_data(tmp_path / f"{subject}_lh.thickness", values)
    Y = fda.io.read_surfaces(tmp_path / "{subject}_lh.thickness")
    Y.chunk(subject=-1, vertex=4).to_zarr(tmp_path / "Y.zarr")
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "Y.zarr")["thickness"].load(), Y)
    Y.rename(None).chunk(vertex=4).to_zarr(path := tmp_path / "unnamed.zarr")
    xr.testing.assert_equal(xr.open_dataarray(path, engine="zarr", chunks={}).load(), Y)
