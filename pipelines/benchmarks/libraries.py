"""Create each library's random forest, with parameters as close to scikit-learn's defaults as it allows."""

import math
from importlib import import_module

import joblib
from sklearn.base import BaseEstimator

LIBRARIES = ["daskforest", "oneDAL", "Snap ML", "XGBoost", "LightGBM", "scikit-learn"]

_SKLEARN_API_MODULES = {"daskforest": "daskforest", "oneDAL": "sklearnex.ensemble", "scikit-learn": "sklearn.ensemble"}
# The boosting libraries sample without replacement, so they get the fraction of distinct rows in a bootstrap sample.
_IN_BAG_FRACTION = 1 - 1 / math.e
_MAX_LIGHTGBM_LEAVES = 2**17


def create_forest(
    library: str, is_regression: bool, n_trees: int, max_depth: int | None, shape: tuple[int, int]
) -> BaseEstimator:
    """Return an unfitted forest for a table of the given shape. Only the requested library is imported."""
    n_rows, n_columns = shape
    suffix = "Regressor" if is_regression else "Classifier"
    feature_fraction = 1.0 if is_regression else math.isqrt(n_columns) / n_columns
    params = {"n_estimators": n_trees, "n_jobs": joblib.cpu_count(), "random_state": 0}
    if library in _SKLEARN_API_MODULES:
        forest_class = getattr(import_module(_SKLEARN_API_MODULES[library]), f"RandomForest{suffix}")
        return forest_class(max_depth=max_depth, **params)
    if library == "Snap ML":
        forest_class = getattr(import_module("snapml"), f"RandomForest{suffix}")
        max_features = None if is_regression else "sqrt"
        return forest_class(max_depth=max_depth, max_features=max_features, use_histograms=True, **params)
    if library == "XGBoost":
        forest_class = getattr(import_module("xgboost"), f"XGBRF{suffix}")
        return forest_class(
            max_depth=max_depth or 0, subsample=_IN_BAG_FRACTION, colsample_bynode=feature_fraction, **params
        )
    # LightGBM allocates memory for every allowed leaf, even if it is unused.
    max_leaves = min(2 ** (max_depth or 64), _MAX_LIGHTGBM_LEAVES, math.ceil(_IN_BAG_FRACTION * n_rows))
    forest_class = getattr(import_module("lightgbm"), f"LGBM{suffix}")
    return forest_class(
        boosting_type="rf",
        subsample=_IN_BAG_FRACTION,
        subsample_freq=1,
        feature_fraction_bynode=feature_fraction,
        max_depth=max_depth or -1,
        num_leaves=max_leaves,
        min_child_samples=1,
        verbose=-1,
        **params,
    )
