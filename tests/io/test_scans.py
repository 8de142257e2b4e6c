"""Subject, session and scan labels, and how those of images match those of covariates."""

import nibabel
import numpy as np
import pytest

import fda_lib as fda
from image_builders import save_gifti

SCANS = [("P1", "MR1"), ("P1", "MR2"), ("P2", "MR1")]
COVARIATES = "id,session,age\nP2,MR1,2\nP1,MR2,1\nP1,MR1,0\n"  # age is the index in SCANS


def assert_rows_aligned(X, Y):
    """Check that each image, whose value is an age, is aligned with that age."""
    aligned_X, aligned_Y = fda.align(X, Y)
    assert len(aligned_Y) == len(Y)
    np.testing.assert_array_equal(aligned_X["age"], aligned_Y[:, 0])


@pytest.fixture
def read_stack(tmp_path):
    image = nibabel.Nifti1Image(np.arange(3.0).reshape(1, 1, 1, 3), np.eye(4))
    nibabel.save(image, path := tmp_path / "all.nii")
    volume = fda.MaskedVolume(np.ones((1, 1, 1)), np.eye(4))
    return lambda subjects: fda.io.read_volumes(path, volume, subjects)[0]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("{0}_{1}.long.{0}/lh.gii", "{session}.long.{subject}/lh.gii"),
        ("{0}_{1}.long.{0}/lh.gii", "{subject}/lh.gii"),
        ("{0}_{1}.long.{0}/lh.gii", "*/lh.gii"),
        ("{1}.long.{0}/lh.gii", "{session}.long.{subject}/lh.gii"),
        ("sub-{0}_ses-{1}/lh.gii", "{subject}/lh.gii"),
        ("sub-{0}_ses-{1}.long.sub-{0}_long-all/lh.gii", "{subject}/lh.gii"),
        ("sub-{0}/ses-{1}/lh.gii", "**/lh.gii"),
        ("data [1]/{0}/{1}/lh.gii", "data [1]/{subject}/{session}/[lr]h.gii"),
        ("{0}_{1}_smooth_lh.gii", "{subject}_{session}_*.gii"),
    ],
)
def test_scan_ids_parsed_from_file_names_match_the_covariates(tmp_path, write_text, name, pattern):
    for age, scan in enumerate(SCANS):
        save_gifti(tmp_path / name.format(*scan), [age])
    Y = fda.io.read_surfaces(tmp_path / pattern)
    assert Y.dims == ("scan", "vertex")
    assert Y["subject"].to_series().nunique() == 2
    assert sorted(Y["session"].values) == ["MR1", "MR1", "MR2"]
    assert_rows_aligned(fda.io.read_covariates(write_text(COVARIATES)), Y)


def test_freesurfer_qdec_table_matches_its_directories(tmp_path, write_text):
    rows = ["fsid fsid-base age"]
    for age, (subject, session) in enumerate(SCANS):
        save_gifti(tmp_path / f"{subject}_{session}.long.{subject}/lh.gii", [age])
        rows.append(f"{subject}_{session} {subject} {age}")
    X = fda.io.read_covariates(write_text("\n".join(rows), "long.qdec.table.dat"))
    assert_rows_aligned(X, fda.io.read_surfaces(tmp_path / "{session}.long.{subject}/lh.gii"))


def test_freesurfer_base_directory_is_not_a_scan(tmp_path):
    for name in ("P1", "P1_MR1.long.P1"):
        save_gifti(tmp_path / name / "lh.gii", [0])
    with pytest.raises(ValueError, match=r"with and without a session.*\{session\}\.long"):
        fda.io.read_surfaces(tmp_path / "{subject}/lh.gii")


def test_subject_id_may_contain_underscores(tmp_path):
    save_gifti(tmp_path / "002_S_0295_bl.gii", [0])
    Y = fda.io.read_surfaces(tmp_path / "{subject}_{session}.gii")
    assert (Y["subject"].item(), Y["session"].item()) == ("002_S_0295", "bl")


def test_bids_label_may_contain_a_plus_sign(tmp_path):
    for subject in ("A+1", "A+2"):
        save_gifti(tmp_path / f"sub-{subject}_ses-x+y_thickness.gii", [0])
    Y = fda.io.read_surfaces(tmp_path / "*.gii")
    assert Y["session"].to_series().to_dict() == {"sub-A+1": "x+y", "sub-A+2": "x+y"}


def test_mapping_keys_may_contain_sessions(tmp_path, write_text):
    files = {scan: save_gifti(tmp_path / f"{age}.gii", [age]) for age, scan in enumerate(SCANS)}
    assert_rows_aligned(fda.io.read_covariates(write_text(COVARIATES)), fda.io.read_surfaces(files))


def test_mapping_with_an_unmatched_pattern_drops_no_subject(tmp_path):
    save_gifti(tmp_path / "a/lh.gii", [0])
    with pytest.raises(FileNotFoundError, match=r"b/\?h"):
        fda.io.read_surfaces({name: tmp_path / name / "?h.gii" for name in "ab"})


@pytest.mark.parametrize(("key", "values"), [("run", "12"), ("space", ["T1w", "fsLR"])])
def test_error_names_duplicate_files_of_a_scan(tmp_path, key, values):
    for value in values:
        save_gifti(tmp_path / f"sub-01_{key}-{value}_thickness.gii", [0])
    selector = f"_{key}-{values[0]}_"
    with pytest.raises(ValueError, match=rf"{selector}thi.*{values[1]}_thi.*'\*{selector}\*'"):
        fda.io.read_surfaces(tmp_path / "*.gii")
    assert len(fda.io.read_surfaces(tmp_path / f"*{selector}*")) == 1


def test_hemispheres_of_different_sessions_are_not_joined(tmp_path):
    for name in ("ses-1_hemi-L", "ses-2_hemi-R"):
        save_gifti(tmp_path / f"sub-01_{name}.gii", [0])
    with pytest.raises(ValueError, match="both hemispheres"):
        fda.io.read_surfaces(tmp_path / "*.gii")


@pytest.mark.parametrize("text", ["a\n007\nNA\n\n", "# order\nsubject_id age\na 1\n007 2\nNA 3\n"])
def test_stack_reads_subject_ids_from_a_file(read_stack, write_text, text):
    with pytest.raises(ValueError, match="3 maps and no IDs"):
        read_stack(None)
    Y = read_stack(write_text(text, "ids.txt", "utf-16"))
    assert Y["subject"].values.tolist() == ["a", "007", "NA"]


def test_stack_with_repeated_ids_has_scans(read_stack):
    Y = read_stack(["a", "b", "a"])
    assert Y["subject"].to_series().to_dict() == {"a_frame0": "a", "b_frame1": "b", "a_frame2": "a"}
    assert "session" not in Y.coords


def test_stack_with_sessions_matches_the_covariates(read_stack, write_text):
    X = fda.io.read_covariates(write_text(COVARIATES))
    id_file = write_text("id,visit\n" + "".join(f"{a},{b}\n" for a, b in SCANS), "ids.csv")
    ids = [f"{subject}_ses-{session}" for subject, session in SCANS]
    for subjects in (SCANS, ids, id_file, X.sort_values("age")["subject"]):
        assert_rows_aligned(X, read_stack(subjects))


def test_covariates_of_another_visit_are_refused(tmp_path, write_text):
    for subject, session, age in [("01", 1, 60), ("02", 2, 75)]:
        save_gifti(tmp_path / f"sub-{subject}_ses-{session}_thickness.gii", [age])
    Y = fda.io.read_surfaces(tmp_path / "*.gii")
    path = write_text(
        "participant_id,session_id,age\n"
        "sub-01,ses-1,60\nsub-01,ses-2,65\nsub-02,ses-1,70\nsub-02,ses-2,75\n"
    )
    with pytest.raises(ValueError, match="sub-02"):
        fda.align(fda.io.read_covariates(path, session="ses-1"), Y)
    with pytest.warns(UserWarning, match="sub-01_2"):
        assert_rows_aligned(fda.io.read_covariates(path), Y)


@pytest.mark.parametrize("session", [None, "bl", "ses-M000"])
def test_adni_table_matches_its_bids_conversion(tmp_path, write_text, session):
    path = write_text(
        "PTID,VISCODE,VISCODE2,age\n999_S_4001,v03,bl,2\n002_S_0295,m06,m06,1\n002_S_0295,bl,bl,0\n"
    )
    scans = ["002S0295_ses-M000", "002S0295_ses-M006", "999S4001_ses-M000"]
    for age, scan in enumerate(scans):
        save_gifti(tmp_path / f"sub-ADNI{scan}_thickness.gii", [age])
    Y = fda.io.read_surfaces(tmp_path / ("*M000*.gii" if session else "*.gii"))
    X = fda.io.read_covariates(path, session=session)
    assert_rows_aligned(X, Y)
    if session:
        assert_rows_aligned(X.set_axis("ADNI" + X.index.str.replace("_", "")), Y)
