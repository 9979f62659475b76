"""The floating-point accumulators agree with scikit-learn, whether batches are added or merged."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from daskforest.metrics.scores import ClassificationScoreAccumulator, RegressionScoreAccumulator

N_ROWS = 3000
WEIGHTS = [np.ones(N_ROWS), np.random.default_rng(1).random(N_ROWS)]
BATCHES = np.array_split(np.arange(N_ROWS), [1, 700, 701])


def score_by_updating(create_accumulator, *arrays):
    accumulator = create_accumulator()
    for rows in BATCHES:
        accumulator.update(*(array[rows] for array in arrays))
    return accumulator.compute()


def score_by_merging(create_accumulator, *arrays):
    accumulator = create_accumulator()
    accumulator.merge(create_accumulator())
    for rows in BATCHES:
        batch_accumulator = create_accumulator()
        batch_accumulator.update(*(array[rows] for array in arrays))
        accumulator.merge(batch_accumulator)
    return accumulator.compute()


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("compute_scores", [score_by_updating, score_by_merging])
def test_classification_scores_match_scikit_learn(n_classes, weights, compute_scores):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=N_ROWS)
    probabilities = rng.dirichlet(np.ones(n_classes), N_ROWS) + 0.3 * np.eye(n_classes)[y]
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    y_predicted = probabilities.argmax(axis=1)
    ranking_inputs = (y, probabilities[:, 1]) if n_classes == 2 else (np.eye(n_classes)[y], probabilities)
    weighted = {"sample_weight": weights}

    scores = compute_scores(partial(ClassificationScoreAccumulator, np.arange(n_classes)), y, probabilities, weights)

    assert scores["rows"] == N_ROWS
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(y, y_predicted, **weighted))
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(y, probabilities, **weighted))
    assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(*ranking_inputs, **weighted), abs=1e-5)
    assert scores["pr_auc"] == pytest.approx(metrics.average_precision_score(*ranking_inputs, **weighted), abs=1e-5)
    np.testing.assert_allclose(scores["confusion_matrix"], metrics.confusion_matrix(y, y_predicted, **weighted))
    per_class = [list(class_scores.values()) for class_scores in scores["per_class"].values()]
    expected = metrics.precision_recall_fscore_support(y, y_predicted, **weighted)
    np.testing.assert_allclose(np.transpose(per_class), expected)


def test_unknown_label_is_incorrect_and_one_class_has_no_roc_auc():
    accumulator = ClassificationScoreAccumulator(np.array(["a", "b"]))
    accumulator.update(np.array([0, -1]), np.array([[1.0, 0], [1, 0]]))
    scores = accumulator.compute()
    assert [scores[name] for name in ("accuracy", "unknown_class_share", "roc_auc")] == [0.5, 0.5, None]


@pytest.mark.parametrize("weights", WEIGHTS)
def test_accuracy_is_exactly_one_if_every_row_is_correct(weights):
    y = np.arange(N_ROWS) % 3
    scores = score_by_updating(partial(ClassificationScoreAccumulator, np.arange(3)), y, np.eye(3)[y], weights)
    assert scores["accuracy"] == 1


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("compute_scores", [score_by_updating, score_by_merging])
def test_regression_scores_match_scikit_learn_for_a_large_mean(weights, compute_scores):
    rng = np.random.default_rng(0)
    y = 1e9 + rng.normal(size=(N_ROWS, 2))
    y_predicted = y + rng.normal(scale=0.5, size=y.shape)
    scores = compute_scores(partial(RegressionScoreAccumulator, 2), y, y_predicted, weights)
    references = {"r2": metrics.r2_score, "rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error}
    for name, compute_expected in references.items():
        assert scores[name] == pytest.approx(compute_expected(y, y_predicted, sample_weight=weights))


@pytest.mark.parametrize("positive_index", [0, 1])
def test_areas_resolve_probabilities_near_zero_and_one(positive_index):
    rng = np.random.default_rng(0)
    is_positive = rng.random(N_ROWS) < 0.3
    margins = rng.normal(size=N_ROWS) + is_positive + rng.choice([-20, 20], N_ROWS)
    probabilities = 1 / (1 + np.exp(-margins))
    outputs = np.empty((N_ROWS, 2))
    outputs[:, positive_index] = probabilities
    outputs[:, 1 - positive_index] = 1 - probabilities
    y = np.where(is_positive, positive_index, 1 - positive_index)

    scores = score_by_updating(
        partial(ClassificationScoreAccumulator, np.array(["a", "b"]), positive_index), y, outputs
    )

    assert scores["positive_class"] == "ab"[positive_index]
    assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(is_positive, probabilities), abs=1e-4)
    assert scores["pr_auc"] == pytest.approx(metrics.average_precision_score(is_positive, probabilities), abs=1e-3)
