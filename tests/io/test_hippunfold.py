import nibabel
import numpy as np
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_flat_mesh
from image_builders import make_surface_models, save_cifti, save_gifti, save_mesh


def write_scan(directory, mesh, uv, density="512", label="hipp", spaces=("T1w", "unfold")):
    """Write both hemispheres of a subject whose thickness is ``u``, the position along the axis."""
    for side, sign in {"L": 1, "R": -1}.items():
        name = f"sub-01_hemi-{side}_{{}}den-{density}_label-{label}_"
        save_gifti(directory / f"{name.format('')}thickness.shape.gii", uv[:, 0])
        unfolded_vertices = np.column_stack(
            [-1.25 * uv[:, 0], sign * (200 - 1.25 * uv[:, 1]), 0 * uv[:, 0]]
        )
        for space in spaces:
            path = directory / f"{name.format(f'space-{space}_')}midthickness.surf.gii"
            save_mesh(path, unfolded_vertices if space == "unfold" else mesh.vertices, mesh.faces)


def test_bundled_density_uses_the_template(tmp_path):
    study = fda.simulate.hippocampus_cohort(3, "2mm", 0)
    for k, values in enumerate(study.Y):
        name = f"sub-{k}/surf/sub-{k}_hemi-{{hemi}}_space-T1w_den-2mm_label-hipp_thickness"
        fda.io.write_surface(values, tmp_path / f"{name}.shape.gii")
    save_gifti(tmp_path / "sub-0_hemi-L_den-512_label-hipp_thickness.shape.gii", np.ones(512))
    with pytest.raises(ValueError, match="'2mm', '512'"):
        fda.io.read_hippunfold(tmp_path)
    Y, mesh = fda.io.read_hippunfold(tmp_path, density="2mm")
    xr.testing.assert_equal(Y.drop_vars("subject"), study.Y.drop_vars("subject"))
    np.testing.assert_array_equal(mesh.faces, study.domain.faces)
    with pytest.raises(FileNotFoundError, match="no folded left"):
        fda.io.read_hippunfold(tmp_path, density="512")


@pytest.mark.parametrize("spaces", [("T1w", "unfold"), ("T1w",)])
@pytest.mark.parametrize("shape", [(16, 32), (32, 16)], ids=["long axis fast", "short axis fast"])
def test_grid_coordinates_follow_the_vertex_order(tmp_path, shape, spaces):
    mesh = make_flat_mesh(*shape)
    uv = mesh.vertices[:, [1, 0] if shape == (16, 32) else [0, 1]]
    write_scan(tmp_path, mesh, uv, spaces=spaces)
    Y, _ = fda.io.read_hippunfold(tmp_path)
    np.testing.assert_array_equal(np.column_stack([Y["u"], Y["v"]]), np.tile(uv, (2, 1)))


@pytest.mark.parametrize(("label", "density"), [("dentate", "0p5mm"), ("hipp", "0p4mm")])
def test_other_meshes_are_read_from_the_midthickness_files(tmp_path, label, density):
    mesh = make_flat_mesh(5, 3)
    write_scan(tmp_path, mesh, mesh.vertices[:, :2], density, label)
    Y, combined_mesh = fda.io.read_hippunfold(tmp_path, label=label)
    np.testing.assert_array_equal(combined_mesh.vertices, np.tile(mesh.vertices, (2, 1)))
    np.testing.assert_allclose(Y["u"], 1.25 * Y[0])


def test_cifti_output(tmp_path):
    mesh = make_flat_mesh(2, 2)
    write_scan(tmp_path, mesh, mesh.vertices[:, :2], "8k")
    path = tmp_path / "cifti/sub-01_den-8k_label-hipp_curvature.dscalar.nii"
    save_cifti(path, np.repeat([1, 2], 4), make_surface_models("HIPPOCAMPUS", 4))
    Y, _ = fda.io.read_hippunfold(tmp_path, "curvature")
    fda.io.write_surface(Y, tmp_path / "out_hemi-{hemi}.shape.gii")
    for side, value in {"L": 1, "R": 2}.items():
        assert nibabel.load(tmp_path / f"out_hemi-{side}.shape.gii").agg_data()[0] == value


def test_entities_select_among_files_of_one_scan(tmp_path):
    for value, space in enumerate(["T1w", "corobl"]):
        name = f"sub-01_hemi-L_space-{space}_den-2mm_label-hipp_thickness.shape.gii"
        save_gifti(tmp_path / name, np.full(419, value))
    with pytest.raises(ValueError, match=r"space-T1w.*space-corobl.*entities=\{'space': 'T1w'\}"):
        fda.io.read_hippunfold(tmp_path)
    assert (fda.io.read_hippunfold(tmp_path, entities={"space": "corobl"})[0] == 1).all()
