"""The exact accumulators, for every metric of the registry."""

import numpy as np
import pytest

from daskforest.metrics.folds import N_FOLDS, assign_folds, create_fold_accumulator
from daskforest.metrics.registry import METRICS, RankingMetric
from daskforest.metrics.scores import create_score_accumulator
from tests.tables import create_forest

N_ROWS = 1000
FOLD_INDICES = assign_folds(0, N_ROWS)

pytestmark = pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.name)


def create_inputs(metric):
    """Return a model's metadata, and the targets, outputs and weights of rows to score."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, 2))
    if metric.task == "regression":
        targets = 100 + rng.normal(size=(N_ROWS, 2))
        outputs = targets + rng.normal(scale=0.5, size=targets.shape)
        model = create_forest("regression")
    else:
        targets = rng.integers(3, size=N_ROWS)
        outputs = rng.dirichlet(np.ones(3), N_ROWS)
        model = create_forest("multiclass")
    return model.fit(X, targets).forest_.metadata, targets, outputs, rng.uniform(0.1, 1, N_ROWS)


def test_score_does_not_depend_on_the_batches(metric):
    metadata, *arrays = create_inputs(metric)
    empty = create_fold_accumulator(metric, metadata, 1.0, None)
    single_batch = empty.copy()
    single_batch.update(*arrays)
    merged = empty.copy()
    for rows in reversed(np.array_split(np.arange(N_ROWS), [1, 300, 301])):
        batch = empty.copy()
        batch.update(*(array[rows] for array in arrays), assign_folds(rows[0], len(rows)))
        merged.merge(batch)
    assert merged.compute().score == single_batch.compute().score
    np.testing.assert_array_equal(merged.compute().jackknife_scores, single_batch.compute().jackknife_scores)


def test_scores_match_the_floating_point_accumulator(metric):
    metadata, targets, outputs, weights = create_inputs(metric)
    submodel_outputs = outputs[::-1].copy()

    def compute_expected(model_outputs, rows):
        reference = create_score_accumulator(metadata)
        reference.update(targets[rows], model_outputs[rows], weights[rows])
        return metric.sign * reference.compute()[metric.name]

    accumulator = create_fold_accumulator(metric, metadata, 1.0, None)
    accumulator.update(targets, outputs, weights, FOLD_INDICES, [submodel_outputs])
    score, jackknife_scores = accumulator.compute()

    assert score == pytest.approx(compute_expected(outputs, slice(None)))
    assert jackknife_scores.shape == (2, 1 + N_FOLDS)
    tolerance = 0.01 if isinstance(metric, RankingMetric) else 1e-12  # the replicates use coarse histograms
    assert jackknife_scores[0, 4] == pytest.approx(compute_expected(outputs, FOLD_INDICES != 3), abs=tolerance)
    assert jackknife_scores[1, 0] == pytest.approx(compute_expected(submodel_outputs, slice(None)), abs=tolerance)
