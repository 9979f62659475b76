"""A table whose target follows a different linear model in each of four clusters, and estimators to fit it."""

import numpy as np
import pandas as pd

from daskforest import LocalExpertsClassifier, LocalExpertsRegressor

N_ROWS = 1200
CROSS_VALIDATED_PARAMS = {"experts": ["linear", "tree"], "n_folds": 2, "gate": "stack", "region_rows": 300}

_CLUSTER_CENTERS = 12 * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
_CLUSTER_SLOPES = np.array([[2, 1], [-2, 1], [1, -2], [-1, -2]])
_DEFAULT_PARAMS = {"region_rows": 150, "random_state": 0}

# The model in format-4.zip was trained on this table, so the column names and the random draws must not change.
MISSING_VALUE_COLUMN = "gappy"


def make_regional_table(seed):
    """Return X and y. X has two coordinates, a noise column with missing values, and a categorical column."""
    rng = np.random.default_rng(seed)
    clusters = rng.integers(4, size=N_ROWS)
    categories = rng.integers(3, size=N_ROWS)
    offsets = rng.normal(size=(N_ROWS, 2))
    noise_feature = rng.normal(size=N_ROWS)
    noise_feature[rng.random(N_ROWS) < 0.05] = np.nan
    east, north = (offsets + _CLUSTER_CENTERS[clusters]).T
    shade = np.array(["pale", "dark", None])[categories]
    X = pd.DataFrame({"east": east, "north": north, MISSING_VALUE_COLUMN: noise_feature, "shade": shade})
    y = (offsets * _CLUSTER_SLOPES[clusters]).sum(axis=1) + 4 * clusters + categories / 2
    return X, y + rng.normal(scale=0.1, size=N_ROWS)


def convert_to_labels(y):
    return np.array(["low", "middle", "high"])[np.digitize(y, [3, 9])]


X, Y = make_regional_table(seed=0)
X_TEST, Y_TEST = make_regional_table(seed=1)
LABELS = convert_to_labels(Y)
LABELS_TEST = convert_to_labels(Y_TEST)


def create_regressor(experts="linear", **params):
    return LocalExpertsRegressor(experts, **_DEFAULT_PARAMS | params)


def create_classifier(experts="linear", **params):
    return LocalExpertsClassifier(experts, **_DEFAULT_PARAMS | params)


def assert_same_experts(expected, actual):
    """Compare the predictions too, because a fingerprint omits the state of external estimators."""
    assert expected.forest_.fingerprint() == actual.forest_.fingerprint()
    method = "predict_proba" if hasattr(expected, "predict_proba") else "predict"
    np.testing.assert_array_equal(getattr(expected, method)(X_TEST), getattr(actual, method)(X_TEST))
