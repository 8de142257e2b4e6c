import nibabel
import numpy as np
import pytest
import xarray as xr

import fda_lib as fda
from image_builders import AFFINE


def test_one_active_voxel_round_trips(tmp_path):
    rng = np.random.default_rng(0)
    mask, images = rng.random((4, 5, 6)) < 0.5, np.zeros((4, 5, 6, 2), "f4")
    mask[1, 2, 3], images[1, 2, 3] = True, [7, 8]
    nibabel.save(nibabel.Nifti1Image(mask.astype("u1"), AFFINE), tmp_path / "mask.nii")
    nibabel.save(nibabel.Nifti1Image(images, AFFINE), tmp_path / "all.nii.gz")
    Y, volume = fda.io.read_volumes(tmp_path / "all.nii.gz", tmp_path / "mask.nii", ["a", "b"])
    result = xr.Dataset({"p_tfce": Y[1] * 0, "estimate": Y[1]})
    fda.io.write_volume(result, tmp_path / "out.nii", volume)
    written = nibabel.load(tmp_path / "out.nii")
    np.testing.assert_array_equal(written.dataobj[..., 0], images[..., 1])
    np.testing.assert_array_equal(written.dataobj[..., 1], ~mask)
    np.testing.assert_array_equal(written.affine, AFFINE)


@pytest.mark.parametrize(
    ("sform_code", "qform_code", "qform"),
    [(4, 4, AFFINE), (0, 1, AFFINE), (3, 0, AFFINE), (4, 1, np.diag([1.5, 2, 3, 1]))],
)
def test_written_volume_has_the_space_of_the_mask(tmp_path, sform_code, qform_code, qform):
    mask = nibabel.Nifti1Image(np.ones((2, 2, 2), "f4"), None)
    mask.set_sform(AFFINE, sform_code)
    mask.set_qform(qform, qform_code)
    nibabel.save(mask, path := tmp_path / "sub-1.nii")
    Y, volume = fda.io.read_volumes(path, path)
    fda.io.write_volume(Y, tmp_path / "out.nii", volume)
    header = nibabel.load(tmp_path / "out.nii").header
    assert (header["sform_code"], header["qform_code"]) == (sform_code, qform_code)
    np.testing.assert_allclose(header.get_best_affine(), AFFINE, atol=1e-6)
    np.testing.assert_allclose(header.get_qform(), qform, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "affine", "cause"),
    [
        ((4, 5, 7), AFFINE, r"\(4, 5, 7\), and the mask \(4, 5, 6\)"),
        ((4, 5, 6), np.eye(4), r"affine is \[\[1.0.*mask's is \[\[0.0"),
        ((30000, 30000, 30000), AFFINE, "would take 108,000.0 GB"),
    ],
)
def test_other_grid_or_impossible_header_is_refused(tmp_path, shape, affine, cause):
    header = nibabel.Nifti1Image(np.zeros((1, 1, 1), "f4"), affine).header
    header.set_data_shape(shape)
    (tmp_path / "sub-1.nii").write_bytes(header.binaryblock + bytes(2000))
    with pytest.raises(ValueError, match=f"sub-1.nii.*{cause}"):
        fda.io.read_volumes(tmp_path / "sub-*.nii", fda.MaskedVolume(np.ones((4, 5, 6)), AFFINE))
