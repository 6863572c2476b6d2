import json

import pandas as pd
import pytest

from tests.workspaces import run_command

CLEAN_CSV = "additional_error,score_mine,score_flat\n10,0.9,1\n0,0.1,1\n2,0.5,1\n4,0.3,1\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n\r\n"),
        "Scores of May\n" + CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", "\t")
        .replace("additional_error", " Additional Error")
        .replace("score_m", "Score M"),
    ],
)
def test_tables_as_people_save_them(daer, tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    _, out, _ = daer("evaluate", tmp_path / "t.csv", "--json")
    summary = json.loads(out)
    assert (summary["mine"]["amae"], summary["flat"]["amae"]) == (2, 4)
    assert summary["mine"]["excess"]["value"] == pytest.approx(2 - (0 + 1 + 2 + 4) / 4)


def test_runs_are_averaged_and_row_order_does_not_count(daer, tmp_path):
    table = pd.DataFrame({"run": [0, 0, 1, 1, 1], "class": list("aabba")})
    table = table.assign(additional_error=[0, 8, 3, 3, 3], score_m=[0, 1, 2, 2, 0])
    table.to_parquet(tmp_path / "a.parquet")
    table[::-1].to_parquet(tmp_path / "b.parquet")
    outputs = [daer("evaluate", tmp_path / f"{name}.parquet", "--json")[1] for name in "ab"]
    assert outputs[0] == outputs[1]
    summary = json.loads(outputs[0])["m"]
    assert (summary["amae"], summary["se"]) == pytest.approx((2.5, 0.5))
    assert summary["by_class"] == {"a": 2.5, "b": 3}
    assert "2.5000" in daer("evaluate", tmp_path / "a.parquet", "--target-mae", 1)[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("additional_error,score_m\n", "has no rows"),
        ("error,score_m\n1,2\n", "no column additional_error"),
        ("additional_error,m\n1,2\n", "no column score_<method>"),
        ("additional_error,score_m\n1,2\n,3\n", "row 3: additional_error is missing"),
        ("additional_error,score_m\n-1,2\n", "row 2: additional_error '-1' is negative"),
        ("additional_error,score_m\n1,high\n", "row 2: score_m 'high' is not a number"),
        ("additional_error,score_m\n1,nan\n", "row 2: score_m 'nan' is not a number"),
        ('additional_error,score_m\n"1,234",0.5\n', "could be a decimal or thousands"),
        ("photo,additional_error,score_m\na,1,2\nTotal:,1,2\n", "row 3: 'Total:' seems to sum"),
        ("additional_error,score_m,Score M\n1,2,3\n", "repeats the column"),
    ],
)
def test_errors_name_the_file_and_the_cause(daer, tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    status, out, err = daer("evaluate", tmp_path / "t.csv")
    assert (status, out) == (1, "")
    assert "t.csv" in err
    assert message in err


def test_a_missing_value_in_parquet_is_named(daer, tmp_path):
    pd.DataFrame({"additional_error": [1, 2], "score_m": [0, None]}).to_parquet(
        tmp_path / "t.parquet"
    )
    assert "row 2: score_m is missing" in daer("evaluate", tmp_path / "t.parquet")[2]


def test_a_table_is_printed_as_utf8_in_an_ascii_locale(tmp_path):
    (tmp_path / "a.csv").write_text("photo,coarse\nZoë.jpg,indoor\n", encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Zoë.jpg" in run_command(tmp_path, "daer", "seeds", "a.csv", **locale).stdout
