import nibabel
import numpy as np
import pytest
import xarray as xr
from nibabel import cifti2

import fda_lib as fda
from image_builders import AFFINE, make_surface_models, save_cifti

VOXELS = [[1, 0, 1], [0, 1, 0], [0, 0, 1]]  # not in the order of image[mask]
MODELS = (
    cifti2.BrainModelAxis.from_surface(np.array([0, 3]), 5, "CortexRight")
    + cifti2.BrainModelAxis.from_surface(np.array([1, 2, 4]), 5, "CortexLeft")
    + cifti2.BrainModelAxis(
        ["ThalamusLeft", "ThalamusLeft", "BrainStem"], VOXELS, affine=AFFINE, volume_shape=(2, 2, 2)
    )
)
VALUES = np.arange(1.0, 9)


@pytest.fixture
def dscalar(tmp_path):
    return save_cifti(tmp_path / "sub-1.dscalar.nii", VALUES, MODELS)


def test_cortex_and_subcortex_round_trip(tmp_path, dscalar):
    cortex, (subcortex, volume) = fda.io.read_surfaces(dscalar), fda.io.read_volumes(dscalar)
    np.testing.assert_array_equal(cortex[0, [5, 8, 1, 2, 4]], VALUES[:5])
    assert cortex.count() == 5
    np.testing.assert_array_equal(volume.to_image(subcortex[0])[*np.transpose(VOXELS)], VALUES[5:])
    np.testing.assert_array_equal(volume.affine, AFFINE)
    assert subcortex["structure"].values.tolist() == ["brain_stem", *["thalamus_left"] * 2]
    fda.io.write_cifti([cortex, subcortex], path := tmp_path / "out.dscalar.nii", like=dscalar)
    np.testing.assert_array_equal(nibabel.load(path).dataobj, [VALUES])
    assert nibabel.load(path).header.get_axis(1) == MODELS


def test_masked_subcortex_is_written_to_its_voxels(tmp_path, dscalar):
    mask = np.zeros((2, 2, 2))
    mask[1, 0, 1] = 1
    Y, _ = fda.io.read_volumes(dscalar, fda.MaskedVolume(mask, AFFINE))
    fda.io.write_cifti(Y, path := tmp_path / "out.dscalar.nii", dscalar)
    np.testing.assert_array_equal(nibabel.load(path).dataobj[0], np.where(VALUES == 6, 6, np.nan))
    with pytest.raises(ValueError, match="another grid"):
        fda.io.write_cifti(Y.assign_coords(x=Y["x"] + 0.5), path, dscalar)
    with pytest.raises(ValueError, match="Two maps named"):
        fda.io.write_cifti([Y, Y], path, dscalar)


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_template_is_never_overwritten(tmp_path, dscalar, link):
    path, content = dscalar, dscalar.read_bytes()
    if link:
        getattr(path := tmp_path / "link.dscalar.nii", link)(dscalar)
    with pytest.raises(FileExistsError, match="overwrite the input"):
        fda.io.write_cifti(2 * fda.io.read_surfaces(dscalar), path, dscalar)
    assert dscalar.read_bytes() == content


def test_dlabel_names_vertices_and_voxels(tmp_path, dscalar):
    table = {key: (name, (0, 0, 0, 1)) for key, name in {2: "V1", 5: "M1", 9: "deep"}.items()}
    rows = cifti2.LabelAxis(["atlas"], [table])
    path = save_cifti(tmp_path / "atlas.dlabel.nii", [2, 5, 5, 5, 2, 9, 2, 5], MODELS, rows)
    labels = fda.io.read_labels(path)
    assert labels.values.tolist() == ["", "M1", "M1", "", "V1", "V1", "", "", "M1", ""]
    xr.testing.assert_equal(labels["hemisphere"], fda.io.read_surfaces(dscalar)["hemisphere"])
    volume = fda.io.read_volumes(dscalar)[1]
    assert fda.io.read_labels(path, volume).values.tolist() == ["M1", "V1", "deep"]


@pytest.mark.parametrize("reader", ["read_region_table", "read_surfaces"])
def test_pscalar_round_trips(tmp_path, reader):
    parcels = cifti2.ParcelsAxis.from_brain_models([("V1", MODELS[:2]), ("M1", MODELS[2:5])])
    for k in (1, 2):
        like = save_cifti(tmp_path / f"sub-{k}.pscalar.nii", [k, 10 * k], parcels)
    Y = getattr(fda.io, reader)(tmp_path / "sub-*.pscalar.nii")
    assert Y.sel(region="M1").to_series().to_dict() == {"sub-1": 10, "sub-2": 20}
    fda.io.write_cifti(Y[0, ::-1], tmp_path / "out.pscalar.nii", like)
    np.testing.assert_array_equal(nibabel.load(tmp_path / "out.pscalar.nii").dataobj, [[1, 10]])


def test_each_structure_and_hemisphere_has_its_gifti_file(tmp_path):
    read_surfaces = fda.io.read_surfaces  # importing the readers registers the dentate in nibabel
    models = make_surface_models("HIPPOCAMPUS", 1) + make_surface_models("HIPPOCAMPUS_DENTATE", 1)
    Y = read_surfaces(save_cifti(tmp_path / "sub-1.dscalar.nii", [1, 2, 3, 4], models))
    with pytest.raises(ValueError, match=r"Two outputs.*\{structure\}"):
        fda.io.write_surface(Y, tmp_path / "hemi-{hemi}.shape.gii")
    fda.io.write_surface(Y, tmp_path / "{structure}_hemi-{hemi}.shape.gii")
    images = [nibabel.load(path) for path in tmp_path.glob("*.gii")]
    assert {image.meta["AnatomicalStructurePrimary"]: image.agg_data()[0] for image in images} == {
        "HippocampusLeft": 1,
        "HippocampusRight": 2,
        "HippocampusDentateLeft": 3,
        "HippocampusDentateRight": 4,
    }
