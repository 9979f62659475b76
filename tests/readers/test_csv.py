"""Every CSV dialect gives the same table as the clean file, or an error that names the cause."""

import csv
import unicodedata

import numpy as np
import pandas as pd
import pytest

from daskforest import DataError, DecisionTreeClassifier, FileOptions, ingest, load
from daskforest.core.schema import ColumnType
from daskforest.readers import csv_cells
from tests.tables import assert_same_trees, create_forest

FRAME = pd.DataFrame(
    {
        "price": [1234.5, 0.25, np.nan, 17.0, 8.75, 2500.125],
        "town": ["Zürich", "Nîmes", "Zürich", None, 'the "Old", town;\nupper', "Nîmes"],
        "day": pd.to_datetime(["2024-01-02", "2024-02-01", "2024-03-25", None, "2023-12-31", "2024-01-02"]),
        "sold": [True, False, True, True, False, False],
        "y": ["a", "b", "a", "b", "b", "a"],
    }
)
CLEAN_CSV = FRAME.to_csv(index=False)


def format_frame_csv(**options):
    return FRAME.to_csv(**{"index": False} | options)


VARIANTS = {
    "semicolons and decimal commas": format_frame_csv(sep=";", decimal=","),
    "quoted decimal commas": format_frame_csv(decimal=","),
    "tabs": format_frame_csv(sep="\t"),
    "pipes": format_frame_csv(sep="|"),
    "thousands": format_frame_csv(float_format="{:,}".format),
    "all quoted": format_frame_csv(quoting=csv.QUOTE_ALL),
    "CRLF": format_frame_csv(lineterminator="\r\n"),
    "CR": format_frame_csv(lineterminator="\r"),
    "NA": format_frame_csv(na_rep="NA"),
    "index": format_frame_csv(index=True),
    "day first": format_frame_csv(date_format="%d/%m/%Y"),
    "month first": format_frame_csv(date_format="%m/%d/%Y"),
    "dotted dates": format_frame_csv(date_format="%d.%m.%Y"),
    "short dotted dates": format_frame_csv(date_format="%d.%m.%y"),
    "named months": format_frame_csv(date_format="%d %b %Y"),
    "upper case": CLEAN_CSV.replace("True", "TRUE").replace("False", "FALSE").replace(",y\n", ",Y\n"),
    "title": "Sales, 2024\n\n" + CLEAN_CSV,
    "padded title": "Sales,,,,\n,,,,\n" + CLEAN_CSV,
    "separator hint": "sep=;\n" + format_frame_csv(sep=";"),
    "blank rows": CLEAN_CSV.replace(",b\n", ",b\n\n,,,,\n  \n") + "\n",
    "spaces": CLEAN_CSV.replace(",a\n", ", a \n").replace("0.25,Nîmes", " 0.25 , Nîmes").replace(",sold", ", sold"),
    "trailing separators": format_frame_csv(lineterminator=",\n"),
    "no final newline": CLEAN_CSV.rstrip(),
    "BOM": CLEAN_CSV.encode("utf-8-sig"),
    "Windows": CLEAN_CSV.encode("cp1252"),
    "backslash escapes": format_frame_csv(doublequote=False, escapechar="\\"),
    "backslash escapes, all quoted": format_frame_csv(doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "currency": format_frame_csv(float_format="${:,}".format),
    "currency and decimal commas": format_frame_csv(sep=";", float_format=lambda value: f"{value} €".replace(".", ",")),
    "UTF-16": format_frame_csv(sep="\t").encode("utf-16"),
}


@pytest.fixture
def ingest_csv(tmp_path):
    """Return a function that writes `content` to a file and ingests it, with the target column `y`."""

    def ingest_csv(content, categorical=None, **options):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ingest(
            path, target="y", store=tmp_path / "s", categorical_features=categorical, options=FileOptions(**options)
        )

    return ingest_csv


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_cells, "_MIN_BLOCK_BYTES", 256)
    monkeypatch.setattr(csv_cells, "_TARGET_BATCH_ROWS", 1)


def format_column_csv(values, name="x"):
    """Return a CSV file with `values` in the column `name`, and alternating labels in the column `y`."""
    return f"{name},y\n" + "".join(f"{value},{index % 2}\n" for index, value in enumerate(values))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_dialect_gives_the_same_table_as_the_frame(variant, ingest_csv, tmp_path):
    expected = ingest(FRAME, target="y", store=tmp_path / "expected")
    actual = ingest_csv(VARIANTS[variant])
    for name in ("column_names", "column_types", "bin_edges", "categories"):
        np.testing.assert_equal(getattr(actual.schema, name), getattr(expected.schema, name))
    np.testing.assert_equal(actual.schema.target.classes, expected.schema.target.classes)
    np.testing.assert_equal(actual.read_block(0), expected.read_block(0))


@pytest.mark.usefixtures("small_blocks")
class TestTypeInferenceUsesTheWholeFile:
    def test_late_float_makes_the_column_float(self, ingest_csv):
        assert ingest_csv(format_column_csv([1, 2] * 300 + [1.5])).schema.bin_edges.tolist() == [1.25, 1.75]

    def test_late_zero_padded_value_makes_the_column_categorical(self, ingest_csv):
        assert ingest_csv(format_column_csv([7, 12] * 300 + ["007"])).schema.categories == {0: ("007", "12", "7")}

    def test_late_text_makes_the_column_categorical(self, ingest_csv):
        assert ingest_csv(format_column_csv([1] * 200 + ["None"] * 200 + list("abcd") * 100)).schema.categories == {
            0: ("1", *"abcd", "None")
        }

    def test_numbers_after_missing_values_are_numeric(self, ingest_csv):
        assert ingest_csv(format_column_csv(["", "NA", "?"] * 200 + [3, 4])).schema.bin_edges.tolist() == [3.5]

    def test_late_date_determines_the_field_order(self, ingest_csv):
        edges = ingest_csv(format_column_csv(["01/02/2024"] * 300 + ["13/02/2024"])).schema.bin_edges
        assert pd.to_datetime(edges, unit="s").tolist() == [pd.Timestamp("2024-02-07")]

    def test_quoted_line_breaks_across_blocks(self, ingest_csv):
        store = ingest_csv(format_column_csv(['"one\ntwo, three"'] * 300))
        assert (store.n_rows, store.schema.categories) == (300, {0: ("one\ntwo, three",)})

    @pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
    def test_a_quoted_line_break_in_the_last_cell(self, ingest_csv, ending):
        assert ingest_csv('y,x\n1,a\n0,"one\n2,three"' + ending).n_rows == 2

    def test_late_unit_is_parsed(self, ingest_csv):
        assert ingest_csv(format_column_csv([0] * 300 + ["2 kg"])).schema.bin_edges.tolist() == [1]

    def test_late_decimal_comma_applies_to_earlier_rows(self, ingest_csv):
        assert ingest_csv(format_column_csv(['"1,500"'] * 600 + ['"2,5"'])).schema.bin_edges.tolist() == [2]

    def test_text_among_numbers_requires_na_or_categorical(self, ingest_csv):
        content = format_column_csv([*range(500), "unknown", 3])
        with pytest.raises(
            DataError, match=r"'x'.*data row 501 of .* has 'unknown'.*--na 'unknown'.*--categorical 'x'"
        ):
            ingest_csv(content)
        assert ingest_csv(content, na=["unknown"]).schema.column_types.tolist() == [ColumnType.NUMBER]
        assert ingest_csv(content, categorical=["x"]).schema.column_types.tolist() == [ColumnType.CATEGORY]


@pytest.mark.parametrize(
    ("content", "message", "resolving_options"),
    [
        ("x;y\n1,234;a\n5;b\n", "'1,234'.*--decimal", {"decimal": ","}),
        ("x;y\n1,5;a\n2,5;a\n1.5;b\n", "has '1.5'.*--decimal", {"na": ["1.5"]}),
        (
            format_column_csv(["01/02/2024", "03/04/2024"]),
            "%d/%m/%Y or %m/%d/%Y; set --date-format",
            {"date_format": "%d/%m/%Y"},
        ),
        (format_column_csv(["$1", "$2", "€2"]), "data row 3 of .* has '€2'", {"categorical": ["x"]}),
        ("x;y\n1,234 kg;a\n5 kg;b\n", "'1,234 kg'.*--decimal", {"decimal": ","}),
        ("x,y\n1,EU\n2,NA\n", "target 'y' is missing.*data row 2", {"categorical": ["y"]}),
    ],
)
def test_ambiguous_file_requires_an_option(content, message, resolving_options, ingest_csv):
    with pytest.raises(DataError, match=message):
        ingest_csv(content)
    assert ingest_csv(content, **resolving_options).n_rows == content.count("\n") - 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,y\n1,2,3\n4,5\n6,7,8\n", "row 3 of .*t.csv has 2 fields, but the header has 3.*'4,5'"),
        ("a,b,y\n1,2,3,4\n5,6,7,8\n", "row 2 of .* has 4 fields"),
        ('y,a\n1,"open\n0,b\n1,c\n', "quote that is never closed"),
        ('y,a\n1,c\n1,"open\n0,b', "quote that is never closed"),
        ('y,x,s\n1,2,"oops\n0,3,a\n1,4,b\n0,5,5" nail\n1,6,c\n', "quote that is never closed"),
        ("a,b,y\nr1,red,no,n\nr2,blue,yes,y\nr3,red,no,n\n", "row 2 of .* has 4 fields"),
        ('x,tags,y\n1.250,"1,2",a\n2.500,3,b\n', "'1.250' .* set --decimal"),
        (format_column_csv([*np.arange(200) + 0.5, "05", "oops"]), "has 'oops'"),
        ('x,name,y\n1,"Bob,0\n2,"Al",1\n3,"Cy",1\n', "quote that is never closed"),
        ("x,y\na,1\nb\0,2\n", "line 3 has a NUL"),
        ("", "is empty"),
        ("a,y", "no rows"),
        ("a,y\n,\n", "no rows"),
        ("1,2\n3,4\n", "no header row"),
        ("a,b\n1,2\n", "no target column 'y'; its columns are 'a', 'b'"),
        ("a,a,y\n1,2,3\n", "more than one column named 'a'"),
        (b"PK\x03\x04\x00\x00\x81\x90 a spreadsheet", "neither Parquet, LIBSVM nor text"),
    ],
)
def test_malformed_file_is_rejected(content, message, ingest_csv):
    with pytest.raises(DataError, match=message):
        ingest_csv(content)


@pytest.mark.parametrize("category", ["≤50K", "€5", "°C", "½"])
def test_valid_utf8_is_read_as_utf8(category, ingest_csv):
    assert ingest_csv(format_column_csv([f"{category} x", "other"] * 50)).schema.categories == {
        0: tuple(sorted([f"{category} x", "other"]))
    }


def test_zero_padding_among_floats_is_numeric(ingest_csv):
    assert ingest_csv(format_column_csv([1.5, "05", "07.5"])).schema.bin_edges.tolist() == [3.25, 6.25]


def test_numeric_na_value_matches_every_notation(ingest_csv):
    assert ingest_csv(format_column_csv([-999, "-999.0", " -999", 1, 2]), na=["-999"]).schema.bin_edges.tolist() == [
        1.5
    ]


def test_every_row_gets_a_prediction_even_if_it_is_empty(tmp_path):
    for frame in (pd.DataFrame({"x": [0.1, np.nan, 0.9]}), pd.DataFrame({"x": [0.1, np.nan, 0.9], "z": np.nan})):
        model = create_forest("regression", bootstrap=False).fit(frame, [0, 1, 2])
        frame.to_csv(tmp_path / "t.csv", index=False)
        assert model.predict(tmp_path / "t.csv").tolist() == [0, 1, 2]


def test_prediction_reuses_the_parse_options_of_training(ingest_csv, tmp_path):
    store = ingest_csv('x,y\n-999,sick\n"1,5",well\n"2,25",well\n', na=["-999"])
    model = create_forest("binary", bootstrap=False).fit(store)
    path = tmp_path / "new.csv"
    path.write_text("x,y\n-999,sick\n2,well\n")
    assert model.score(path) == 1
    path.write_text('x,y\n"1,125",well\n')
    assert model.score(path) == 1
    path.write_text("x,y\n1,well\n2,NA\n")
    with pytest.raises(DataError, match=r"missing.*data row 2"):
        model.score(path)


def test_times_of_day_and_explicit_date_format(ingest_csv):
    assert ingest_csv(format_column_csv(["9:30", "10:30"])).schema.bin_edges.tolist() == [36_000]
    assert ingest_csv(
        format_column_csv(["31012020", "01022020"]), date_format="%d%m%Y"
    ).schema.column_types.tolist() == [ColumnType.TIME]


def test_prediction_uses_the_column_types_of_training(tmp_path):
    frame = pd.DataFrame({"code": ["1", "2", "x", "007"] * 50, "size": 1.0})
    model = create_forest("binary").fit(frame, frame.code == "2")
    (tmp_path / "t.csv").write_text('size,note,code\n1,"3,5",2\n,ignored,1\n')
    assert model.predict(tmp_path / "t.csv").tolist() == [True, False]
    (tmp_path / "t.csv").write_text("size,code\nlarge,2\n")
    with pytest.raises(DataError, match=r"'size'.*data row 1 .* has 'large'"):
        model.predict(tmp_path / "t.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text_value", ["€uro", "°C", "½", "ÅÄÖ", "“quoted”", "charset=latin1 é"])
def test_encoding_is_detected_for_any_text(encoding, text_value, ingest_csv):
    schema = ingest_csv(format_column_csv([text_value, "other"] * 50, name=text_value).encode(encoding)).schema
    assert (schema.column_names, set(schema.categories[0])) == ((text_value,), {text_value, "other"})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([r'"C:\data\"', r'"D:\"'], {"C:\\data\\", "D:\\"}),
        ([r'"{""a"": ""x \""y\"", z""}"', "b"], {r'{"a": "x \"y\", z"}', "b"}),
        ([r'"5\", wide"', r'"a \\ b"'], {'5", wide', "a \\ b"}),
        ([r'"say \"hi\""', r"\N", '"N"'], {'say "hi"', "N"}),
    ],
)
def test_a_backslash_is_an_escape_only_where_the_rows_require_it(cells, expected, ingest_csv):
    assert set(ingest_csv(format_column_csv(cells * 3)).schema.categories[0]) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (r'"5\", wide"', '5", wide'),
        (r'"5\" wide"', '5" wide'),
        (r'"5\""', '5"'),
        (r'"say \"hi\""', 'say "hi"'),
        (r'"{""a"": ""x \""y\"", z""}"', r'{"a": "x \"y\", z"}'),
    ],
)
def test_escapes_after_the_head_are_read(cell, expected, ingest_csv, monkeypatch):
    monkeypatch.setattr("daskforest.readers.csv_dialect.HEAD_BYTES", 256)
    store = ingest_csv(format_column_csv(["a"] * 200 + [cell, "a", cell, "a"]))
    assert (store.n_rows, set(store.schema.categories[0])) == (204, {expected, "a"})


def test_escapes_that_follow_a_literal_backslash_are_named_in_the_error(ingest_csv, monkeypatch):
    monkeypatch.setattr("daskforest.readers.csv_dialect.HEAD_BYTES", 256)
    with pytest.raises(DataError, match=r"row 203 .*--escape-char"):
        ingest_csv(format_column_csv([r'"D:\"'] + ["a"] * 200 + [r'"5\", wide"']))


@pytest.mark.parametrize("escape_char", "\\^")
def test_explicit_escape_character_is_applied(escape_char, ingest_csv):
    content = format_column_csv(["a", f'"5{escape_char}", wide"'] * 3)
    assert ingest_csv(content, escape_char=escape_char).schema.categories == {0: ('5", wide', "a")}


class TestNoHeader:
    ROWS = "no,5.1,red\nyes,4.9,blue\nno,4,red\nyes,4.7,blue\nno,5.0,blue\n"

    @pytest.mark.parametrize(
        ("content", "target"),
        [
            (ROWS, "0"),
            (ROWS, "4"),
            (ROWS, "no"),
            (ROWS, "label"),
            ("0,0,1\n1,0,0\n0,1,1\n", "1"),
            ("0,1\n1,0\n0,1\n", "1"),
            ("p,x,s\ne,x,y\np,b,s\n", "0"),
            ("2024-01-01,$5,a\n2024-01-02,$6,b\n", "2"),
        ],
    )
    def test_header_that_looks_like_data_is_rejected(self, content, target, tmp_path):
        (tmp_path / "t.csv").write_text(content)
        with pytest.raises(DataError, match=r"looks like data.*--no-header"):
            ingest(tmp_path / "t.csv", target=target, store=tmp_path / "s")

    @pytest.mark.parametrize(("header", "target"), [("0,1,2", "2"), ("y,2019,2020", "2020"), ("y,400.5,410", "y")])
    def test_numbers_can_be_names(self, header, target, tmp_path):
        (tmp_path / "t.csv").write_text(f"{header}\n7,8.5,9\n5,6.5,4\n")
        assert ingest(tmp_path / "t.csv", target=target, store=tmp_path / "s").n_rows == 2

    def test_training_and_prediction_read_every_row(self, run, tmp_path):
        (tmp_path / "t.csv").write_text(self.ROWS)
        options = ["--learner", "tree", "--model", "m"]
        assert run("train", "t.csv", "--no-header", "--target", "0", *options)[0] == 0
        frame = pd.read_csv(tmp_path / "t.csv", header=None)
        model = load(tmp_path / "m")
        assert_same_trees(model, DecisionTreeClassifier(random_state=0).fit(frame[[1, 2]], frame[0]))
        frame[[1, 2]].to_csv(tmp_path / "features.csv", header=False, index=False)
        for data in (tmp_path / "t.csv", tmp_path / "features.csv", frame):
            assert model.predict(data).tolist() == frame[0].tolist()
        (tmp_path / "wide.csv").write_text("1,no,5.1,red\n")
        with pytest.raises(DataError, match="has 4 columns, but the model expects 2 or 3"):
            model.predict(tmp_path / "wide.csv")

    def test_a_model_trained_with_names_reads_its_columns_in_order(self, run, tmp_path):
        frame = pd.DataFrame({"size": [1.5, 2.5], "kind": ["a", "b"]})
        DecisionTreeClassifier().fit(frame, ["p", "q"]).save(tmp_path / "m")
        frame.to_csv(tmp_path / "t.csv", header=False, index=False)
        assert "--no-header" in run("predict", "m", "t.csv", "--output", "-")[2]
        _, output, _ = run("predict", "m", "t.csv", "--no-header", "--output", "-")
        assert output.replace('"', "").split()[1:] == ["p", "q"]


@pytest.mark.parametrize("delimiter", ";\t,")
def test_explicit_decimal_mark_is_stored_in_the_model(delimiter, ingest_csv, tmp_path):
    content = f'x{delimiter}y\n"1,250"{delimiter}a\n17{delimiter}b\n1.100{delimiter}c\n'
    model = DecisionTreeClassifier().fit(ingest_csv(content, decimal=","))
    for line, expected in zip(content.splitlines()[1:], "abc", strict=True):
        (tmp_path / "new.csv").write_text(f"x{delimiter}y\n{line}\n")
        assert model.predict(tmp_path / "new.csv").tolist() == [expected]
