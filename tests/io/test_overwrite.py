import pytest

import fda_lib as fda


@pytest.mark.parametrize(
    "make_input",
    [
        lambda path: path,
        lambda path: [None, {"01": str(path)}],
        lambda path: path.parents[1] / "**/*.gii",
        lambda path: path.with_name("hemi-{subject}.gii"),
    ],
)
def test_check_no_overwrite_finds_inputs_in_every_form_and_through_links(tmp_path, make_input):
    path = tmp_path / "study [1]" / "hemi-L.gii"
    path.parent.mkdir()
    path.touch()
    (tmp_path / "results").mkdir()
    (tmp_path / "results/test-L.out").symlink_to(path)
    (tmp_path / "results/earlier.out").touch()
    fda.io.check_no_overwrite(tmp_path / "results/earlier.out", make_input(path))
    with pytest.raises(FileExistsError, match=r"test-L\.out"):
        fda.io.check_no_overwrite([tmp_path / "results/test-{hemi}.out"], make_input(path))
