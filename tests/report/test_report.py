"""The HTML report and the notebook summary."""

import pickle
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from sklearn import calibration, metrics

from daskforest import DecisionTreeClassifier, ForestSearch, ParameterError, RandomForestClassifier, load
from daskforest.metrics.scores import ClassificationScoreAccumulator
from daskforest.report.rendering import format_number
from daskforest.report.tree_preview import build_tree_preview
from tests.tables import TARGETS, create_booster, create_forest, make_mixed_table, make_noisy_table

# Text that HTML, Jinja or Matplotlib would interpret if it were not escaped.
SPECIAL_STRINGS = [
    "<script>alert(1)</script>",
    '"><img src=x>',
    "</svg><i>{{ 7*7 }}",
    "$\\frac$ & $",
    "_hidden",
    "日本\x00",
]


class ParsedPage(HTMLParser):
    """The tags, links, section ids and text nodes of a page. `text in page` searches within each text node."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.links = []
        self.section_ids = []
        self.text_nodes = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        for name, value in attributes:
            if name in ("src", "href", "xlink:href"):
                self.links.append(value)
            elif tag == "section" and name == "id":
                self.section_ids.append(value)

    def handle_data(self, text):
        self.text_nodes.append(" ".join(text.split()))

    def __contains__(self, text):
        return any(text in text_node for text_node in self.text_nodes)


@pytest.fixture
def render_report(tmp_path):
    """Return a function that writes a model's report, checks that it is self-contained, and returns it parsed."""

    def render_report(model, X=None, y=None):
        path = tmp_path / "report.html"
        model.report(path, X, y)
        page = ParsedPage(path.read_text("utf-8"))
        assert all(link.startswith(("#", "data:")) for link in page.links)
        assert not {"script", "img", "link", "i"} & set(page.tags)
        return page

    return render_report


def add_date_column(X):
    return X.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(X.smooth * 99, "D"))


@pytest.mark.parametrize("target", TARGETS)
def test_report_has_every_section_and_the_scores_of_all_rows(render_report, target):
    X, targets = make_mixed_table()
    model = create_forest(target, n_estimators=12).fit(add_date_column(X), targets[target])
    X_test, test_targets = make_mixed_table(400, 1)
    X_test = add_date_column(X_test)
    page = render_report(model, X_test, test_targets[target])
    assert page.section_ids == ["scores", "importance", "dependence", "tree", "data", "training"]
    assert page.tags.count("svg") == 11
    assert format_number(model.score(X_test, test_targets[target])) in page.text_nodes
    for text in ("On 400 rows, which are treated as held out", "40 categories", "2024-", "Growing"):
        assert text in page
    assert ("Confusion matrix" in page) == (target != "regression")
    assert ("Coverage of the 5% to 95% interval" in page) == (target == "regression")


def test_training_table_is_scored_out_of_bag_or_with_a_warning(render_report):
    X, y = make_noisy_table(300, 2)
    forest = create_forest("regression", n_estimators=30, oob_score=True).fit(X, y)
    assert format_number(forest.oob_score_) in render_report(forest, X, y).text_nodes
    tree = DecisionTreeClassifier().fit(X, y > 0)
    assert "every tree was trained on all of it" in render_report(tree, X, y > 0)


def test_names_and_labels_are_escaped(render_report):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {name: rng.choice(SPECIAL_STRINGS, 300) if len(name) % 2 else rng.random(300) for name in SPECIAL_STRINGS}
    )
    y = X[SPECIAL_STRINGS[0]].rename("y")
    grid = {"class_weight": [None, {SPECIAL_STRINGS[0]: 2}]}
    model = ForestSearch(create_forest("binary"), grid).fit(X, y).best_estimator_

    page = render_report(model, X[1:], y[1:])
    for name in SPECIAL_STRINGS[1:5]:
        assert page.text_nodes.count(name) >= 4  # in at least two charts and two tables
    assert "日本\\x00" in page

    summary_html = model._repr_html_()
    assert SPECIAL_STRINGS[0] in ParsedPage(summary_html)
    for name in SPECIAL_STRINGS[:3]:
        assert name not in summary_html


def test_saved_model_keeps_its_search_history_and_phases(render_report, tmp_path):
    grid = {"n_estimators": [32], "max_depth": [1, None], "max_features": [1, "sqrt", None]}
    search = ForestSearch(create_forest("regression"), grid).fit(*make_noisy_table(2000))
    search.save(tmp_path / "model")
    model = load(tmp_path / "model")
    history = model.forest_.artifacts.history
    assert [phase["name"] for phase in history["phases"]] == ["reading", "binning", "searching", "growing"]
    assert history["search"]["candidates"][search.best_index_]["trail"][-1] == [32, search.best_score_]

    page = render_report(model)
    n_pruned = list(search.cv_results_["drop_reason"]).count("trails the best")
    assert page.section_ids == ["importance", "tree", "search", "training"]
    assert "6 candidates" in page
    assert f"{n_pruned} for “trails the best”" in page
    assert format_number(search.best_score_) in page


def test_report_of_an_unpickled_model_omits_time_and_memory(render_report):
    model = create_booster("regression", early_stopping=True).fit(*make_noisy_table(300))
    assert "Cumulative peak memory" in render_report(model)
    page = render_report(pickle.loads(pickle.dumps(model)))
    assert "Cumulative peak memory" not in page
    assert "no record of its training time" in page
    assert "Loss monitored by early stopping" in page


@pytest.mark.parametrize("history", [None, {}, {"version": "0.7.0", "in_memory": True, "search": None}])
def test_history_keys_are_optional(render_report, history):
    model = create_forest("regression").fit(*make_noisy_table(100))
    model.forest_.artifacts = model.forest_.artifacts._replace(history=history)
    page = render_report(model)
    assert page.section_ids == ["importance", "tree", "training"]
    assert "no record of its training time" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["one class", "constant target", "rotation", "sparse", "multiple targets", "unknown labels"]
)
def test_unusual_models_and_tables(render_report, case):
    X_dense, y_numeric = make_noisy_table(120, 2)
    X_sparse = scipy.sparse.random_array((120, 500), density=0.05, format="csr", rng=0)
    y_with_new_label = np.append(np.arange(119) % 2, 2)
    cases = {
        "one class": (create_forest("binary"), X_dense, y_numeric * 0, "1 classes"),
        "constant target": (create_forest("regression"), X_dense, y_numeric * 0, "Increase in RMSE"),
        "rotation": (create_forest("binary", "rotation"), X_dense, y_numeric > 0, "Rotation ensemble"),
        "sparse": (create_forest("multiclass"), X_sparse, np.arange(120) % 40, "of the 25 most frequent"),
        "multiple targets": (create_forest("regression"), X_dense, np.tile(X_dense, 2), "Actual 2"),
        "unknown labels": (create_forest("binary"), X_dense, y_with_new_label, "not one of the model's classes"),
    }
    model, X, y, expected_text = cases[case]
    model.fit(X[:100], y[:100])
    assert expected_text in render_report(model, X[100:], y[100:])


def test_tree_preview_shows_conditions_and_predictions():
    X = pd.DataFrame({"size": [1.0, 2.0, np.nan, 4.0] * 30, "color": ["red", "green", "blue"] * 40})
    model = DecisionTreeClassifier().fit(X, (X.color == "red") & ~(X["size"] < 3))
    root = build_tree_preview(model.forest_)
    assert root.column_name == "color"
    assert root.prediction == "False (83%)"
    assert sorted(child.condition.removesuffix(" ∅") for child in root.children) == ["any other", "red"]

    red_node = next(child for child in root.children if child.children)
    assert [child.condition for child in red_node.children] == ["≤ 3", "> 3 ∅"]
    assert [child.prediction for child in red_node.children] == ["False (100%)", "True (100%)"]
    assert red_node.weight_fraction == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("distinct_values", "expected_text"),
    [
        (2000 + np.arange(4), "≤ 2001.5"),
        ((np.arange(4) - 1.5) * 1e308, "-1.5e+308 to"),
        (np.array(["0001-01-01", "1969-01-01", "1971-01-01", "9999-12-31"], "datetime64[s]"), "to 9999-12-31"),
    ],
)
def test_extreme_values_and_close_thresholds(render_report, distinct_values, expected_text):
    y = np.arange(200) % 4
    X = pd.DataFrame({"a": distinct_values[y]})
    assert expected_text in render_report(create_forest("regression").fit(X, y), X[:50], y[:50])


def test_report_never_overwrites_its_input_table(tmp_path):
    frame = pd.DataFrame({"a": [0, 1], "y": [0, 1]})
    path = tmp_path / "table.csv"
    frame.to_csv(path, index=False)
    model = create_forest("binary").fit(frame[["a"]], frame.y)
    with pytest.raises(ParameterError, match="also an input"):
        model.report(path, path, frame.y)


def test_roc_and_calibration_curves_match_scikit_learn():
    rng = np.random.default_rng(0)
    uniform_draws = rng.random(3000)
    probabilities = rng.random(3000)
    labels = (uniform_draws < probabilities**2).astype(int)
    scores = ClassificationScoreAccumulator(np.arange(2))
    scores.update(labels, np.column_stack([1 - probabilities, probabilities]))

    false_positive_rates, true_positive_rates, area = scores.compute_roc_curve(1)
    assert metrics.auc(false_positive_rates, true_positive_rates) == pytest.approx(area, abs=1e-3)
    assert area == pytest.approx(metrics.roc_auc_score(labels, probabilities), abs=1e-5)

    mean_probabilities, frequencies, _ = scores.compute_calibration_curve()
    expected_frequencies, expected_probabilities = calibration.calibration_curve(labels, probabilities, n_bins=10)
    np.testing.assert_allclose(frequencies, expected_frequencies, rtol=1e-4)
    np.testing.assert_allclose(mean_probabilities, expected_probabilities, rtol=1e-4)


def test_notebook_summary_appears_after_fit():
    X, targets = make_mixed_table(300)
    model = RandomForestClassifier(20, oob_score=True)
    assert "Trained on" not in model._repr_mimebundle_()["text/html"]

    page = ParsedPage(model.fit(X, targets["binary"])._repr_mimebundle_()["text/html"])
    for text in ("300 rows of 14 columns", "2 classes: no, yes", "smooth", format_number(model.oob_score_)):
        assert text in page

    with sklearn.config_context(display="text"):
        assert not hasattr(model, "_repr_html_")
        assert list(model._repr_mimebundle_()) == ["text/plain"]


def test_error_names_the_missing_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "daskforest.report.page", None)
    model = create_forest("binary").fit([[0], [1]], [0, 1])
    with pytest.raises(ParameterError, match=r"needs daskforest\[report\]"):
        model.report(tmp_path / "report.html")
    assert not list(tmp_path.iterdir())
