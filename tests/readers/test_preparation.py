"""Variants of labels and categories, non-string column labels, and rows with a missing target."""

import logging
import unicodedata

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from daskforest import DataError, DecisionTreeClassifier, FileOptions, ParameterError, ingest, load
from daskforest.readers import preparation
from tests.tables import assert_same_trees, create_forest, make_mixed_table

X, Y = make_mixed_table(600)
SKIP_MISSING_TARGET = FileOptions(skip_missing_target=True)


def randomize_case_and_unicode_form(values, seed):
    variants = [str, str.lower, str.upper, str.title, lambda text: unicodedata.normalize("NFD", text)]
    choices = np.random.default_rng(seed).integers(len(variants), size=len(values))
    return [variants[choice](value) for value, choice in zip(values, choices, strict=True)]


class TestLetterCase:
    @pytest.mark.parametrize("form", ["frame", "categorical", "csv", "parquet"])
    @pytest.mark.parametrize("labels", [("no", "yes"), ("Annulé", "Payé")])
    def test_variants_give_the_same_model_as_the_clean_table(self, form, labels, tmp_path, caplog):
        caplog.set_level(logging.INFO, "daskforest")
        towns = np.array(["Zürich", "USA", "Uganda", "Straße", "McAllen", "oslo"])[X["count"] % 6]
        clean = X[["smooth"]].assign(town=towns, y=np.where(Y["binary"] == "no", *labels))
        varied = clean.assign(
            town=randomize_case_and_unicode_form(clean.town, 0), y=randomize_case_and_unicode_form(clean.y, 1)
        )
        varied.to_csv(tmp_path / "csv", index=False)
        varied.to_parquet(tmp_path / "parquet")
        frames = {"frame": varied, "categorical": varied.astype({"town": "category", "y": "category"})}
        data = frames.get(form, tmp_path / form)
        create_forest("binary").fit(ingest(data, target="y", store=tmp_path / "store")).save(tmp_path / "model")
        assert "Merged categories of column 'town': " in caplog.text
        assert "Merged labels of column 'y': " in caplog.text
        model = load(tmp_path / "model")
        expected = create_forest("binary").fit(clean[["smooth", "town"]], clean.y)
        assert model.forest_.fingerprint() == expected.forest_.fingerprint()
        np.testing.assert_array_equal(model.predict_proba(data), expected.predict_proba(clean))
        assert model.score(tmp_path / "csv") == expected.score(clean, clean.y)

    def test_most_frequent_variant_names_the_class(self, tmp_path):
        frame = pd.DataFrame({"x": range(104), "y": ["Yes"] * 50 + ["no"] * 50 + ["yes", "YES", "No", "NO"]})
        assert ingest(frame, target="y", store=tmp_path / "s").schema.target.classes.tolist() == ["Yes", "no"]

    def test_variants_are_merged_before_rare_categories_are_pooled(self):
        names = [f"name {index}" for index in range(300)]
        clean = pd.DataFrame({"x": names[:100] * 2 + names[100:]})
        varied = clean.assign(x=[name.upper() for name in names[:100]] + names)
        models = [create_forest("regression").fit(frame, np.arange(400) % 100) for frame in (clean, varied)]
        assert models[0].forest_.fingerprint() == models[1].forest_.fingerprint()

    @pytest.mark.parametrize(
        ("values", "category_count"),
        [
            (["a", "A", "b"], 3),
            (["aa", "Aa", "AA"], 3),
            (["mW", "MW"], 2),
            (["y", "Y", "n", "N"], 2),
            (["Na", "NA", "K"], 2),
        ],
    )
    def test_significant_letter_case_is_preserved(self, values, category_count):
        model = DecisionTreeClassifier().fit(pd.DataFrame({"x": values}), range(len(values)))
        assert len(model.forest_.metadata.schema.categories[0]) == category_count

    def test_case_sensitive_option_keeps_all_variants(self, tmp_path):
        frame = pd.DataFrame({"x": ["us", "US"], "y": ["polish", "Polish"]})
        schema = ingest(frame, target="y", store=tmp_path / "s", options=FileOptions(case_sensitive=True)).schema
        assert (schema.categories[0], schema.target.classes.tolist()) == (("US", "us"), ["Polish", "polish"])


class TestColumnLabels:
    MATRIX = X[["smooth", "with_missing", "count"]].to_numpy()

    @pytest.mark.parametrize(
        "labels", [pd.RangeIndex(3), [2020, 7, 0], pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)])]
    )
    def test_non_string_labels_are_matched_by_name(self, labels, tmp_path):
        frame = pd.DataFrame(self.MATRIX, columns=labels)
        create_forest("regression").fit(frame, Y["regression"]).save(tmp_path / "model")
        model = load(tmp_path / "model")
        reordered = frame.iloc[:, [2, 0, 1]]
        expected = model.predict(self.MATRIX)
        np.testing.assert_array_equal(model.predict(reordered), expected)
        assert not hasattr(model, "feature_names_in_")
        with pytest.raises(DataError, match="no feature column"):
            model.predict(frame.iloc[:, 1:])
        if not isinstance(labels, pd.MultiIndex):
            reordered.to_csv(tmp_path / "t.csv", index=False)
            np.testing.assert_array_equal(model.predict(tmp_path / "t.csv"), expected)
            np.testing.assert_array_equal(model.predict(dd.from_pandas(reordered, npartitions=2)).compute(), expected)

    def test_default_labels_are_matched_by_position_against_names(self):
        named = pd.DataFrame(self.MATRIX, columns=["a", "b", "c"])
        unnamed = pd.DataFrame(self.MATRIX)
        for trained, predicted in ((named, unnamed), (unnamed, named)):
            model = create_forest("regression").fit(trained, Y["regression"])
            np.testing.assert_array_equal(model.predict(predicted), model.predict(trained))

    def test_an_integer_names_the_target(self, tmp_path):
        store = ingest(pd.DataFrame(self.MATRIX), target=0, drop=[2], store=tmp_path / "s")
        assert store.schema.input_names == ("1",)


@pytest.mark.parametrize("frequency", ["D", "M", "Q"])
def test_a_period_is_its_start_time(frequency):
    periods = pd.DataFrame({"period": pd.period_range("2020-01-01", periods=30, freq=frequency)})
    expected = DecisionTreeClassifier(random_state=0).fit(
        periods.assign(period=periods.period.dt.start_time), range(30)
    )
    for frame in (periods, periods.astype(object), periods.astype(str), pa.table(periods)):
        assert_same_trees(DecisionTreeClassifier(random_state=0).fit(frame, range(30)), expected)


@pytest.mark.parametrize("convert", [pd.Series, pd.Categorical, pd.IntervalIndex, np.asarray, list])
def test_intervals_are_labels(convert):
    intervals = pd.cut(X.smooth, 3)
    model = DecisionTreeClassifier().fit(X, convert(intervals))
    assert model.predict(X).tolist() == list(map(str, intervals))


class TestMissingTargets:
    IS_KEPT = (np.arange(600) % 5 > 0) & ((np.arange(600) < 100) | (np.arange(600) > 300))

    @pytest.mark.parametrize("target", ["binary", "regression"])
    @pytest.mark.parametrize("form", ["frame", "y", "csv", "parquet"])
    def test_skipping_rows_equals_deleting_them(self, form, target, tmp_path, monkeypatch):
        monkeypatch.setattr(preparation, "_MAX_INLINE_VALUES", 0)
        monkeypatch.setattr("daskforest.readers.views._RANK_BLOCK_BYTES", 4)
        weights = 1.0 + X["count"]
        frame = X.assign(y=pd.Series(Y[target]).where(self.IS_KEPT), w=weights)
        frame["smooth"] = frame.smooth.astype(str).where(self.IS_KEPT, "not measured")
        frame.to_csv(tmp_path / "csv", index=False)
        frame.to_parquet(tmp_path / "parquet", row_group_size=70)
        if form == "y":
            arguments = {"data": frame[X.columns], "y": frame.y, "sample_weight": weights}
        else:
            arguments = {"data": frame if form == "frame" else tmp_path / form, "target": "y", "weight": "w"}
        store = ingest(**arguments, store=tmp_path / "store", options=SKIP_MISSING_TARGET)
        expected = create_forest(target).fit(X[self.IS_KEPT], Y[target][self.IS_KEPT], weights[self.IS_KEPT])
        assert_same_trees(create_forest(target).fit(store), expected)

    def test_rows_of_a_sparse_matrix_are_skipped(self, tmp_path):
        matrix = scipy.sparse.random_array((600, 9), density=0.3, format="csr", rng=0)
        store = ingest(
            matrix, np.where(self.IS_KEPT, Y["regression"], np.nan), store=tmp_path / "s", options=SKIP_MISSING_TARGET
        )
        expected = create_forest("regression").fit(matrix[self.IS_KEPT], Y["regression"][self.IS_KEPT])
        assert_same_trees(create_forest("regression").fit(store), expected)

    def test_the_command_line_names_the_option_and_the_rows_of_the_file(self, run, tmp_path):
        (tmp_path / "t.csv").write_text("x,w,y\n1,1,a\n2,1,\n3,1,NA\n4,-1,b\n")
        train = ["train", "t.csv", "--target", "y", "--learner", "tree", "--model", "m"]
        _, _, message = run(*train)
        assert "data row 2 of" in message
        assert "--skip-missing-target" in message
        assert "data row 4 of" in run(*train, "--skip-missing-target", "--weight", "w")[2]
        assert "Skipping 2 row(s) with no target" in run(*train, "--skip-missing-target")[2]
        assert run("evaluate", "m", "t.csv", "--skip-missing-target")[0] == 0
        assert "no target is read" in run("predict", "m", "t.csv", "--output", "-", "--skip-missing-target")[2]

    def test_table_with_only_missing_targets_is_rejected(self, tmp_path):
        with pytest.raises(DataError, match="missing in all 2 rows"):
            ingest([[1], [2]], [np.nan, np.nan], store=tmp_path / "s", options=SKIP_MISSING_TARGET)


@pytest.mark.parametrize(
    "options", [{"date_format": "dd/mm"}, {"date_format": "%Q"}, {"century_start": 30}, {"na": [9]}]
)
def test_invalid_file_options_are_rejected(options):
    with pytest.raises(ParameterError, match=next(iter(options))):
        FileOptions(**options)
