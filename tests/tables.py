"""Small generated tables, and ways to compare forests."""

import numpy as np
import pandas as pd

import daskforest

TARGETS = ["binary", "multiclass", "regression"]


def make_mixed_table(n_rows=1500, seed=0):
    """Return features of every column type, and a target of each task that depends on them."""
    rng = np.random.default_rng(seed)
    colour, city = rng.integers(4, size=n_rows), rng.integers(40, size=n_rows)
    X = pd.DataFrame(
        {
            "smooth": rng.normal(size=n_rows),
            "with_missing": np.where(rng.random(n_rows) < 0.25, np.nan, rng.exponential(size=n_rows)),
            "count": rng.poisson(3, n_rows),
            "colour": np.array(["red", "green", "blue", None], object)[colour],
            "city": [f"city {index}" for index in city],
            "flag": rng.random(n_rows) < 0.3,
            "constant": 1.0,
            "absent": np.nan,
            **{f"rare_{index}": (rng.random(n_rows) < 0.02).astype(int) for index in range(6)},
        }
    )
    signal = (
        X.smooth + X.with_missing.fillna(3) / 2 + (colour == 1) + (city % 3 == 0) + rng.normal(scale=0.4, size=n_rows)
    )
    targets = {
        "binary": np.where(signal > 1.3, "yes", "no"),
        "multiclass": np.digitize(signal, [0, 1, 2, 3]),
        "regression": signal.to_numpy(),
    }
    return X, targets


def make_noisy_table(n_rows, n_features=6, seed=0):
    """Return float32 features and a regression target, on which a tree has a leaf for every row."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features), np.float32)
    return X, X[:, 0] * X[:, 1] + rng.normal(size=n_rows)


def make_coarse_table(target, n_rows=400, n_features=5):
    """Return small integers that equal their bin indices, the same as floats with NaN for 0, and a target."""
    rng = np.random.default_rng(0)
    bin_indices = rng.integers(7, size=(n_rows, n_features))
    signal = (bin_indices[:, 0] == 0) + bin_indices[:, 1] * bin_indices[:, -1] / 12 + rng.normal(size=n_rows)
    y = {"binary": (signal > 1) * 1, "multiclass": np.digitize(signal, [0.5, 1.5]), "regression": signal}[target]
    return bin_indices, np.where(bin_indices, bin_indices, np.nan), y


def create_forest(target, learner="forest", **parameters):
    family = {"forest": "RandomForest", "extra": "ExtraTrees", "rotation": "RandomRotation"}[learner]
    estimator_class = getattr(daskforest, family + ("Regressor" if target == "regression" else "Classifier"))
    return estimator_class(**{"n_estimators": 3, "random_state": 0} | parameters)


def create_booster(target, **parameters):
    estimator_class = (
        daskforest.GradientBoostingRegressor if target == "regression" else daskforest.GradientBoostingClassifier
    )
    return estimator_class(**{"max_iter": 4, "random_state": 0} | parameters)


def create_evolved_tree(**parameters):
    return daskforest.EvolvedTreeClassifier(
        **{"population_size": 16, "n_generations": 20, "random_state": 0} | parameters
    )


def list_trees(model):
    forest = getattr(model, "forest_", model)
    return [forest.get_single_tree_model(index).trees for index in range(len(forest))]


def assert_same_trees(first, second):
    first, second = (getattr(model, "forest_", model) for model in (first, second))
    np.testing.assert_array_equal(first.metadata.schema.bin_edges, second.metadata.schema.bin_edges)
    assert first.metadata.schema.categories == second.metadata.schema.categories
    np.testing.assert_array_equal(first.tree_offsets, second.tree_offsets)
    for name in first.trees._fields:
        np.testing.assert_array_equal(getattr(first.trees, name), getattr(second.trees, name), err_msg=name)


def list_task_names(stream):
    """Return the names of the functions that a cluster ran, from its task stream."""
    return {str(event["key"]).split("-")[0] for event in stream.data}
