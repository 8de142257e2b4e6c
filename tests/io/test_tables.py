"""What every table reader shares: encodings, separators, headers and number formats."""

import bz2
import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

import fda_lib as fda
from fda_lib.io import files

CANONICAL_CSV = "subjectID,age,group\n007,61.5,AD\n7,70.25,CN\nA7,,None\n"
EXPECTED = pd.DataFrame(
    {"age": [61.5, 70.25, np.nan], "group": ["AD", "CN", "None"]},
    pd.Index(["007", "7", "A7"], name="subject"),
)
VARIANTS = {
    "clean": CANONICAL_CSV,
    "semicolons and decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "tabs, BIDS": CANONICAL_CSV.replace(",,", ",n/a,")
    .replace(",", "\t")
    .replace("subjectID", "participant_id"),
    "a byte-order mark": "\ufeff" + CANONICAL_CSV,
    "a title": "Baseline visit, wave 1\n\n" + CANONICAL_CSV,
    "a padded title and empty rows": "Cohort,,\n,,\n"
    + CANONICAL_CSV.replace("\n7", "\n,,\n\n7")
    + ",,\n",
    "a row of group names": "Subject,Values,\n" + CANONICAL_CSV,
    "carriage returns alone": CANONICAL_CSV.replace("\n", "\r"),
    "spaces": CANONICAL_CSV.replace(",", " , "),
    "separators at the ends": CANONICAL_CSV.replace("\n", ",\n"),
    "an index column": "\n".join(f"{k or ''},{row}" for k, row in enumerate(CANONICAL_CSV.split())),
    "two index columns": "\n".join(
        f"{k or ''},{k or 'Unnamed: 0'},{row}" for k, row in enumerate(CANONICAL_CSV.split())
    ),
    "an unnamed ID column": CANONICAL_CSV.replace("subjectID", ""),
    "capitals": CANONICAL_CSV.replace("subjectID", "SUBJECT ID"),
    "REDCap": CANONICAL_CSV.replace("subjectID", "record_id"),
    "comments as wide as the table": "# made by a, b, c\n" * 60 + "\n" + CANONICAL_CSV,
    "a commented header": "# exported today\n# " + CANONICAL_CSV,
    "comments and spaces, TractSeg": "# path=/data/SUBJECT_ID/x.csv\n\n# one two three four\n"
    + CANONICAL_CSV.replace(",,", ",NA,").replace(",", " "),
    "full-width digits": CANONICAL_CSV.replace("61.5", "\uff16\uff11\uff0e\uff15"),
}
READERS = {
    "covariates": lambda path, **options: fda.io.read_covariates(path, **options)["value"],
    "observations": lambda path, **options: fda.io.read_observations(
        path, "value", "node", **options
    ),
    "profiles": fda.io.read_tract_profiles,
    "regions": lambda path, **options: fda.io.read_region_table(path, regions=["value"], **options),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_format_variants_parse_like_the_canonical_csv(write_text, text):
    pd.testing.assert_frame_equal(fda.io.read_covariates(write_text(text)), EXPECTED)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("id,age\n", "header and a row"),
        (CANONICAL_CSV + "A8,5", "truncated"),
        (CANONICAL_CSV + "Source: the clinic\n", "ends in a note.*Source"),
        (CANONICAL_CSV + "7,1,AD\n", "'7' is duplicated"),
        (CANONICAL_CSV + "8,1,5,AD\n", "more values than the header"),
        (CANONICAL_CSV + ",1,AD\n", "'subjectID' is empty in row 4"),
        (CANONICAL_CSV + "Total,131.75,\n", "'Total'.*summary"),
        (CANONICAL_CSV + "Mean,65.9,\nSD,6.2,\n", "'Mean', 'SD'.*summary"),
        (CANONICAL_CSV + "Std. Dev.,6.2,\n", "'Std. Dev.'.*summary"),
        (CANONICAL_CSV + "Total (n=3),131.75,\n", r"'Total \(n=3\)'.*summary"),
        (CANONICAL_CSV + "# end, of, file\n", "'# end'.*note"),
        ("id age score\na 61 NA\nb 28\nc 70 30\n", "row 2 below the header has too few"),
        ("i\0d\0\t\0x\0\n\0a\0\t\0b\0\n\0", "encoding="),
        ("id;icv\na;1,450\nb;980\n", "'1,450'.*ambiguous.*decimal="),
        ("id,age,age\n1,2,3\n", "repeats 'age'"),
        ("name,age\nx,2\n", "subject="),
        (",age\n0,2\n1,3\n", "subject="),
        ('id\tnote\tage\na\t"tall\t1\nb\tx\t2\n', "unclosed quote"),
        ('id\tnote\tage\na\t"tall\t1\nb\tx\t2\nc\t5 ft 2"\t3\nd\tx\t4\n', "unclosed quote.*'note'"),
        ("id;icv\na;1.450\nb;980\n", "'1.450'.*ambiguous.*decimal="),
        ("id\ticv\na\t1.450\nb\t980\n", "'1.450'.*ambiguous.*decimal="),
        ('id,icv\na,"1,450"\nb,980\n', "'1,450'.*ambiguous.*decimal="),
    ],
)
def test_error_names_the_file_and_the_cause(write_text, text, cause):
    with pytest.raises(ValueError, match=f"table.csv.*{cause}"):
        fda.io.read_covariates(write_text(text))


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("id;x\na;1.450\nb;980\n", ",", [1450, 980]),
        ("id;x\na;1.450\nb;980\n", ".", [1.45, 980]),
        ("id;x;age\na;1.450;61,5\nb;980;70\n", None, [1450, 980]),
        ("id;x;age\na;1.450;61.5\nb;980;70\n", None, [1.45, 980]),
        ("id;x\na;1.450,5\nb;1\u202f980\n", None, [1450.5, 1980]),
        ('id,x\na,"1,450.5"\nb,"1,980"\n', None, [1450.5, 1980]),
        ("id\tx\na\t2.451\nb\t2.512\n", None, [2.451, 2.512]),
        ("id;x\n" + "".join(f"s{k};1\n" for k in range(50)) + "t;0,5\n", None, [1] * 50 + [0.5]),
    ],
)
def test_thousands_separators_follow_the_decimal_mark(write_text, text, decimal, expected):
    assert fda.io.read_covariates(write_text(text), decimal=decimal)["x"].tolist() == expected


def test_dots_in_dates_are_not_thousands_separators(write_text):
    X = fda.io.read_covariates(write_text("id;x;day\na;0,5;31.01.2024\nb;1.200;01.02.2024\n"))
    assert X.to_dict("list") == {"x": [0.5, 1200], "day": ["31.01.2024", "01.02.2024"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("label", ["Zürich", "São Paulo", "5 µm ± 2"])
def test_spreadsheet_encodings_are_detected(write_text, encoding, label):
    rows = "".join(f"s{k}\t0.5\tx\r\n" for k in range(2000))
    path = write_text(f"id\tfa\tsite\r\n{rows}t\t0.5\t{label}\r\n", "table.txt", encoding)
    assert fda.io.read_covariates(path)["site"].iloc[-1] == label


def test_other_encodings_are_given_by_name(write_text):
    path = write_text("id,site\na,Москва\n", encoding="cp1251")
    assert fda.io.read_covariates(path, encoding="cp1251")["site"].item() == "Москва"
    with pytest.raises(ValueError, match=r"table\.csv.*encoding="):
        fda.io.read_covariates(path, encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_table_longer_than_the_sample(write_text, monkeypatch, encoding):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 1001)
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 100)
    text = "id,site,age\n" + "".join(f"s{k},éééééé,{k}\n" for k in range(300))
    assert len(fda.io.read_covariates(write_text(text, encoding=encoding))) == 300
    with pytest.raises(ValueError, match="truncated"):
        fda.io.read_covariates(write_text(text + "t,é", encoding=encoding))


def test_compressed_tables(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CANONICAL_CSV.encode("utf-16")))
    (tmp_path / "a.csv.bz2").write_bytes(bz2.compress(CANONICAL_CSV.encode()))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CANONICAL_CSV)
    for path in tmp_path.iterdir():
        pd.testing.assert_frame_equal(fda.io.read_covariates(path), EXPECTED)


def test_table_above_the_size_limit_is_refused(tmp_path):
    with (path := tmp_path / "huge.csv").open("wb") as sparse_file:
        sparse_file.truncate(3 * 10**9)
    with pytest.raises(ValueError, match="limit of 2 GB"):
        fda.io.read_covariates(path)


@pytest.mark.parametrize("read_table", READERS.values(), ids=READERS)
def test_every_reader_accepts_the_table_options(write_text, tmp_path, read_table):
    path = write_text("code:node:value\n01:0:1.450\n1:0:980\n")
    result = read_table(path, subject="code", sep=":", decimal=",")
    assert np.ravel(result).tolist() == [1450, 980]
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as writer:
        for name, value in {"first": 1.5, "second": 2.5}.items():
            table = pd.DataFrame({"id": ["a"], "node": 0, "value": value})
            table.to_excel(writer, sheet_name=name, index=False)
    assert read_table(path, sheet="second").item() == read_table(path, sheet=1).item() == 2.5
    with pytest.warns(UserWarning, match="omitted 'second'.*sheet="):
        assert read_table(path).item() == 1.5
    with pytest.raises(ValueError, match="one of 'first', 'second'"):
        read_table(path, sheet="third")


def test_reader_skips_a_title_sheet_and_parses_numeric_text(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as writer:
        pd.DataFrame({"Cohort": ["exported today"]}).to_excel(writer, sheet_name="a", index=False)
        table = pd.DataFrame({"id": ["a", "b"], "x": ["61,5", "1.450"], "y": [2.451, 980]})
        table.to_excel(writer, sheet_name="b", index=False)
    assert fda.io.read_covariates(path).to_dict("list") == {"x": [61.5, 1450], "y": [2.451, 980]}


def test_unnamed_last_column_is_kept(write_text):
    X = fda.io.read_covariates(write_text("id,age,\na,61,rescan\nb,70,moved\n"))
    assert X.to_dict("list") == {"age": [61, 70], "Unnamed: 2": ["rescan", "moved"]}


def test_initials_are_ids(write_text):
    X = fda.io.read_covariates(write_text("id,age\nNA,NA\nJB,70\nSD,61\n"))
    assert X.index.tolist() == ["NA", "JB", "SD"]
    np.testing.assert_array_equal(X["age"], [np.nan, 70, 61])


def test_quoted_line_breaks_are_preserved(write_text):
    X = fda.io.read_covariates(write_text('id,age,note\na,61,x\nb,70,"moved,\nrescan"'))
    assert X["note"].tolist() == ["x", "moved,\nrescan"]


def test_labels_are_unicode_normalized(write_text):
    X = fda.io.read_covariates(write_text("id,site\na,Gen\u00e8ve\nb,Gene\u0300ve\n"))
    assert X["site"].nunique() == 1


@pytest.mark.parametrize("seed", range(30))
def test_written_tables_round_trip(write_text, seed):
    rng = np.random.default_rng(seed)
    separator, decimal, line_end, title = (
        str(rng.choice(choices))
        for choices in ([*",;\t|"], [*".,"], ["\n", "\r\n", "\r"], ["", "Cohort\n", "# a, b; c\n"])
    )
    index = pd.Index([f"{k:03d}" for k in range(rng.integers(1, 7))], name="subject")
    values = rng.normal(0, 10.0 ** rng.integers(6), len(index)).round(2)
    table = pd.DataFrame({"x": values, "site": "a b"}, index)
    text = title + table.to_csv(sep=separator, decimal=decimal)
    actual = fda.io.read_covariates(write_text(text.replace("\n", line_end)))
    pd.testing.assert_frame_equal(actual, table)
