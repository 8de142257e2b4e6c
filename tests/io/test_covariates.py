import numpy as np
import pandas as pd
import pytest

import fda_lib as fda

ADNI = (
    "PHASE,PTID,RID,VISCODE,VISCODE2,SCORE,ID\n"
    "ADNI1,999_S_0001,1,bl,bl,10.3,1\nADNI1,999_S_0001,1,m06,m06,11.3,2\n"
    "ADNI2,999_S_4001,4001,v03,bl,8.0,3\nADNI4,999_S_10001,10001,4_bl,bl,9.0,4\n"
)


def test_adni_visits_and_missing_codes(write_text):
    path = write_text(
        "RID,VISCODE,MMSE,SHIFT,ABETA\n2,bl,-4,-4,>1700\n2,m06,28,-1,900\n3,bl,20,0,800\n"
    )
    assert fda.io.read_covariates(path).index.tolist() == ["2_bl", "2_m06", "3_bl"]
    X = fda.io.read_covariates(path, session="bl", missing={"MMSE": [-4, -1], "ABETA": [">1700"]})
    np.testing.assert_array_equal(
        X[["MMSE", "SHIFT", "ABETA"]], [[np.nan, -4, np.nan], [20, 0, 800]]
    )


def test_adni_baseline_is_found_in_every_phase(write_text):
    X = fda.io.read_covariates(write_text(ADNI), session="bl")
    assert X["SCORE"].to_dict() == {"999_S_0001": 10.3, "999_S_4001": 8.0, "999_S_10001": 9.0}
    assert fda.io.read_covariates(write_text(ADNI)).index[2] == "999_S_4001_bl"


def test_subjects_without_the_session_are_reported(write_text):
    with pytest.warns(UserWarning, match="no session 'v03': '999_S_0001', '999_S_10001'"):
        X = fda.io.read_covariates(write_text(ADNI), session="v03")
    assert X.index.tolist() == ["999_S_4001"]
    with pytest.raises(ValueError, match="no session 'm12', but 'bl', 'm06'"):
        fda.io.read_covariates(write_text(ADNI), session="m12")


@pytest.mark.parametrize("session", ["ses-2", "2", 2])
def test_one_row_per_subject_keeps_its_session(write_text, session):
    path = write_text("id,session_id,age\na,ses-1,60\na,ses-2,65\nb,ses-2,70\n")
    X = fda.io.read_covariates(path, session=session)
    assert X["age"].tolist() == [65, 70]
    assert X.loc[["b"], ["age"]].attrs["sessions"] == {"a": "2", "b": "2"}


@pytest.mark.parametrize("last_site_code", ["002", " 002"])
def test_code_with_leading_zeros_is_a_label(write_text, last_site_code):
    rows = "".join(f"s{k},116,{k}\n" for k in range(60))
    X = fda.io.read_covariates(write_text(f"id,site,age\n{rows}t,,0\nu,{last_site_code},10\n"))
    assert X["site"].dropna().unique().tolist() == ["116", "002"]
    assert X["age"].dtype == int


def test_bids_sessions_files_are_one_table(write_text, tmp_path):
    header = "session_id\tage\tsite\n"
    write_text(f"{header}ses-1\t60\t002\nses-2\t61.5\t002\n", "sub-01/sub-01_sessions.tsv")
    write_text(f"{header}ses-1\t70\t116\n", "sub-02/sub-02_sessions.tsv")
    X = fda.io.read_covariates(tmp_path / "sub-*/sub-*_sessions.tsv")
    assert X["age"].to_dict() == {"sub-01_1": 60, "sub-01_2": 61.5, "sub-02_1": 70}
    assert X["subject"].tolist() == ["sub-01", "sub-01", "sub-02"]
    assert X["site"].tolist() == ["002", "002", "116"]


def test_similar_levels_are_reported(write_text):
    with pytest.warns(UserWarning, match="'group' has the similar labels 'CN', 'cn'"):
        X = fda.io.read_covariates(write_text("id,group\na,CN\nb,cn\nc,AD\n"))
    assert X["group"].nunique() == 3


def test_booleans_with_a_missing_value(write_text):
    X = fda.io.read_covariates(write_text("id,smoker\na,True\nb,\nc,False\n"))
    assert X["smoker"].dropna().tolist() == [True, False]
    assert pd.isna(X["smoker"]["b"])
