"""An output's extension selects its format, and one that names another format is rejected."""

import pandas as pd
import pytest

from tests.tables import create_forest

ROWS = pd.DataFrame({"x": [0.0, 1.0, 2.0, 3.0], "y": [0, 0, 1, 1]})


@pytest.fixture(autouse=True)
def write_inputs(tmp_path):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    create_forest("binary").fit(ROWS[["x"]], ROWS.y).save(tmp_path / "model.zarr")


@pytest.mark.parametrize("name", ["scored.xlsx", "scored.json", "scored.csv.zip", "scored.parquet.gz"])
def test_unknown_extension_is_rejected_with_the_supported_formats(name, run, tmp_path):
    for command in (
        ("predict", "model.zarr", "rows.csv", "--output"),
        ("explain", "model.zarr", "rows.csv", "--method", "shap", "--output"),
    ):
        status, _, error_output = run(*command, name)
        assert status == 1
        assert f"{name} has an unsupported extension; use .csv, .tsv or .parquet" in error_output
        assert not (tmp_path / name).exists()


@pytest.mark.parametrize(("name", "separator"), [("scored", ","), ("a.tsv.csv", ","), ("A.TSV.GZ", "\t")])
def test_last_extension_selects_the_format_in_any_letter_case(name, separator, run):
    assert run("predict", "model.zarr", "rows.csv", "--keep", "x", "--output", name)[0] == 0
    assert pd.read_csv(name, sep=separator).columns.tolist() == ["x", "prediction"]
