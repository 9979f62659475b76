"""Compare seeded fits of every learner with the results recorded in pins.json.

The cases use only the public API, so a refactoring must pass them unchanged. After an intended change of results,
regenerate pins.json with `python -m tests.contract.test_pins` and review the diff.

The pins must hold on every CPU. The tables are therefore generated with elementwise arithmetic only. Results that
depend on BLAS or on the platform's `exp` are compared with a tolerance, and all others by their SHA-256 digest.
"""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import daskforest

PINS_PATH = Path(__file__).with_name("pins.json")
TRAIN_ROW_COUNT = 600
TEST_ROW_COUNT = 100
ROW_COUNT = TRAIN_ROW_COUNT + TEST_ROW_COUNT
SAMPLED_VALUE_COUNT = 5
SEED = 7

ROUNDING_TOLERANCE = 1e-9
# k-means, PCA and linear solvers can amplify the rounding differences between BLAS implementations.
SOLVER_TOLERANCE = 1e-4


class Dataset(NamedTuple):
    X_train: Any
    y_train: np.ndarray
    sample_weight: np.ndarray
    X_test: Any


# The results of one fit, by name. "exact" and "approximate" are the two sections of a pin.
Results = dict[str, Any]
Pin = dict[str, Results]


@dataclass(frozen=True)
class Case:
    """One seeded fit. `exact` and `approximate` name attributes, or methods that are called with the test rows."""

    estimator_name: str
    target_kind: str
    parameters: dict[str, Any] = field(default_factory=dict)
    feature_kind: str = "dense"
    is_weighted: bool = False
    warm_start_parameters: dict[str, Any] | None = None
    search_parameters: dict[str, Any] | None = None
    has_exact_fingerprint: bool = True
    exact: tuple[str, ...] = ("predict",)
    approximate: tuple[str, ...] = ()
    tolerance: float = ROUNDING_TOLERANCE


def generate_uniform(random_state: np.random.RandomState, *shape: int) -> np.ndarray:
    """Return multiples of 2**-12 in [-1, 1), which float32 represents exactly."""
    return random_state.randint(-4096, 4096, shape, dtype=np.int64) / 4096


def generate_dataset(feature_kind: str, target_kind: str) -> Dataset:
    random_state = np.random.RandomState(SEED)  # unlike Generator, its stream is the same in every NumPy version
    values = generate_uniform(random_state, ROW_COUNT, 6)
    noise = generate_uniform(random_state, ROW_COUNT)
    sample_weight = 1.25 + generate_uniform(random_state, ROW_COUNT)
    if feature_kind == "sparse":
        values[generate_uniform(random_state, ROW_COUNT, 6) < 0.25] = 0
    signal = 2 * values[:, 0] + 1.5 * values[:, 1] + 2 * values[:, 2] * values[:, 3] + 0.5 * noise

    features: Any = values
    if feature_kind == "sparse":
        features = sparse.csr_matrix(values)
    elif feature_kind == "mixed":
        category_indices = random_state.randint(0, 9, ROW_COUNT, dtype=np.int64)
        signal = signal + (category_indices % 3 - 1)
        features = pd.DataFrame(values, columns=[f"x{index}" for index in range(6)])
        features["category"] = pd.Categorical.from_codes(category_indices, list("abcdefghi"))
        features["flag"] = values[:, 5] > 0
        for column in ("x0", "x2", "category"):
            features[column] = features[column].mask(generate_uniform(random_state, ROW_COUNT) > 0.75)

    target = {
        "binary": (signal > 0.5).astype(np.int64),
        "multiclass": np.array(["low", "medium", "high"])[np.digitize(signal, [-0.75, 0.75])],
        "regression": signal,
        "multi-target": np.column_stack([signal, values[:, 4] - values[:, 0] + 0.25 * noise]),
    }[target_kind]
    train, test = slice(TRAIN_ROW_COUNT), slice(TRAIN_ROW_COUNT, None)
    return Dataset(features[train], target[train], sample_weight[train], features[test])


def make_forest_case(estimator_name: str, target_kind: str, parameters: dict | None = None, **options: Any) -> Case:
    """Return a case for averaged trees, whose probabilities are exact."""
    if not estimator_name.startswith("DecisionTree"):
        parameters = {"n_estimators": 6} | (parameters or {})
    outputs = ("predict", "predict_proba") if estimator_name.endswith("Classifier") else ("predict",)
    exact = (*outputs, "apply", *options.pop("exact", ()))
    return Case(estimator_name, target_kind, parameters or {}, exact=exact, **options)


def make_boosting_case(target_kind: str, parameters: dict | None = None, **options: Any) -> Case:
    """Return a case for boosting, whose raw scores are exact and whose probabilities depend on `exp`."""
    parameters = {"max_iter": 8, "max_leaf_nodes": 8} | (parameters or {})
    exact = ("predict", "apply", "n_iter_")
    approximate = options.pop("approximate", ())
    if target_kind == "regression":
        estimator_name = "GradientBoostingRegressor"
    else:
        estimator_name = "GradientBoostingClassifier"
        exact, approximate = (*exact, "decision_function"), (*approximate, "predict_proba")
    return Case(estimator_name, target_kind, parameters, exact=exact, approximate=approximate, **options)


def make_evolution_case(tree_type: str, target_kind: str, **options: Any) -> Case:
    parameters = {"tree_type": tree_type, "population_size": 16, "n_generations": 20, "max_leaf_nodes": 12}
    exact = ("predict", "predict_proba", "apply", "oblique_weights_")
    return Case(
        "EvolvedTreeClassifier", target_kind, parameters, exact=exact, approximate=("fitness_curve_",), **options
    )


def make_experts_case(target_kind: str, parameters: dict, *, uses_blas: bool = True, **options: Any) -> Case:
    """Return a case for local experts. With `uses_blas`, only the regions of the test rows are exact."""
    is_regression = target_kind == "regression"
    estimator_name = "LocalExpertsRegressor" if is_regression else "LocalExpertsClassifier"
    output = "predict" if is_regression else "predict_proba"
    exact = ("apply", "n_regions_")
    if uses_blas:
        options |= {"has_exact_fingerprint": False, "approximate": (output,), "tolerance": SOLVER_TOLERANCE}
    else:
        exact = (*exact, output)
    return Case(estimator_name, target_kind, {"region_rows": 150} | parameters, exact=exact, **options)


def make_search_case(estimator_name: str, target_kind: str, parameters: dict, **search_parameters: Any) -> Case:
    return Case(
        estimator_name,
        target_kind,
        parameters,
        search_parameters=search_parameters,
        exact=("predict", "best_params_", "best_index_", "n_trees_grown_"),
        approximate=("best_score_",),
    )


FOREST_CLASSIFIER, FOREST_REGRESSOR = "RandomForestClassifier", "RandomForestRegressor"
FOREST_EXPERT = {"learner": "forest", "n_estimators": 3}
BOOSTING_EXPERT = {"learner": "boosting", "max_iter": 5}
EARLY_STOPPING = {"early_stopping": True, "max_iter": 60, "learning_rate": 0.6, "n_iter_no_change": 3}

CASES = {
    "forest-binary": make_forest_case(FOREST_CLASSIFIER, "binary", approximate=("feature_importances_",)),
    "forest-multiclass": make_forest_case(FOREST_CLASSIFIER, "multiclass"),
    "forest-regression": make_forest_case(FOREST_REGRESSOR, "regression", approximate=("feature_importances_",)),
    "forest-multi-target": make_forest_case(FOREST_REGRESSOR, "multi-target"),
    "forest-categories-missing-multiclass": make_forest_case(FOREST_CLASSIFIER, "multiclass", feature_kind="mixed"),
    "forest-categories-missing-regression": make_forest_case(FOREST_REGRESSOR, "regression", feature_kind="mixed"),
    "forest-sample-weight-binary": make_forest_case(FOREST_CLASSIFIER, "binary", is_weighted=True),
    "forest-sample-weight-regression": make_forest_case(FOREST_REGRESSOR, "regression", is_weighted=True),
    "forest-class-weight": make_forest_case(FOREST_CLASSIFIER, "binary", {"class_weight": {0: 1, 1: 3}}),
    "forest-class-weight-balanced": make_forest_case(FOREST_CLASSIFIER, "multiclass", {"class_weight": "balanced"}),
    "forest-entropy": make_forest_case(FOREST_CLASSIFIER, "multiclass", {"criterion": "entropy"}),
    "forest-sparse-binary": make_forest_case(FOREST_CLASSIFIER, "binary", feature_kind="sparse"),
    "forest-sparse-regression": make_forest_case(FOREST_REGRESSOR, "regression", feature_kind="sparse"),
    "forest-max-leaf-nodes": make_forest_case(FOREST_CLASSIFIER, "binary", {"max_leaf_nodes": 10}),
    "forest-ccp-alpha": make_forest_case(FOREST_REGRESSOR, "regression", {"ccp_alpha": 0.02}),
    "forest-size-limits": make_forest_case(
        FOREST_REGRESSOR, "regression", {"max_depth": 5, "min_samples_leaf": 4, "max_samples": 0.5, "max_bins": 32}
    ),
    "forest-oob-score-binary": make_forest_case(
        FOREST_CLASSIFIER,
        "binary",
        {"n_estimators": 30, "oob_score": True},
        exact=("oob_decision_function_",),
        approximate=("oob_score_",),
    ),
    "forest-oob-score-regression": make_forest_case(
        FOREST_REGRESSOR,
        "regression",
        {"n_estimators": 30, "oob_score": True},
        exact=("oob_prediction_",),
        approximate=("oob_score_",),
    ),
    "forest-warm-start": make_forest_case(FOREST_CLASSIFIER, "binary", warm_start_parameters={"n_estimators": 9}),
    "forest-quantiles": make_forest_case(FOREST_REGRESSOR, "regression", approximate=("predict_quantiles",)),
    "forest-shap-multiclass": make_forest_case(
        FOREST_CLASSIFIER, "multiclass", feature_kind="mixed", approximate=("shap_values", "expected_value_")
    ),
    "forest-shap-regression": make_forest_case(
        FOREST_REGRESSOR, "regression", approximate=("shap_values", "expected_value_")
    ),
    "forest-extra-trees-multiclass": make_forest_case("ExtraTreesClassifier", "multiclass", feature_kind="mixed"),
    "forest-extra-trees-regression": make_forest_case("ExtraTreesRegressor", "regression"),
    "forest-single-tree-multiclass": make_forest_case("DecisionTreeClassifier", "multiclass", feature_kind="mixed"),
    "forest-single-tree-regression": make_forest_case("DecisionTreeRegressor", "regression"),
    "forest-single-tree-random-splitter": make_forest_case("DecisionTreeClassifier", "binary", {"splitter": "random"}),
    "forest-rotation-multiclass": make_forest_case("RandomRotationClassifier", "multiclass", feature_kind="mixed"),
    "forest-rotation-regression": make_forest_case("RandomRotationRegressor", "regression", {"n_rotations": 2}),
    "boosting-binary": make_boosting_case("binary"),
    "boosting-multiclass": make_boosting_case("multiclass"),
    "boosting-regression": make_boosting_case("regression"),
    "boosting-absolute-error": make_boosting_case("regression", {"loss": "absolute_error"}),
    "boosting-categories-missing": make_boosting_case("binary", feature_kind="mixed"),
    "boosting-weights": make_boosting_case("multiclass", {"class_weight": "balanced"}, is_weighted=True),
    "boosting-subsample-l2": make_boosting_case(
        "regression", {"subsample": 0.7, "max_features": 0.5, "l2_regularization": 2.0}
    ),
    "boosting-early-stopping": make_boosting_case(
        "binary", EARLY_STOPPING, approximate=("train_score_", "validation_score_")
    ),
    "boosting-sparse": make_boosting_case("binary", feature_kind="sparse"),
    "boosting-warm-start": make_boosting_case("regression", warm_start_parameters={"max_iter": 12}),
    "boosting-shap": make_boosting_case("binary", approximate=("shap_values", "expected_value_")),
    "evolution-univariate": make_evolution_case("univariate", "binary"),
    "evolution-univariate-categories-missing": make_evolution_case("univariate", "multiclass", feature_kind="mixed"),
    "evolution-oblique": make_evolution_case("oblique", "binary"),
    "evolution-mixed-sample-weight": make_evolution_case("mixed", "multiclass", is_weighted=True),
    "experts-input-linear-regression": make_experts_case("regression", {}),
    "experts-input-linear-multiclass": make_experts_case("multiclass", {}, feature_kind="mixed"),
    "experts-input-tree": make_experts_case("binary", {"experts": "tree"}),
    "experts-input-pca-average": make_experts_case(
        "regression", {"reduction": "pca", "n_dimensions": 3, "gate": "average"}
    ),
    "experts-input-stacking": make_experts_case("regression", {"gate": "stack", "stack_fraction": 0.3}),
    "experts-output-linear": make_experts_case("regression", {"partition": "output"}, is_weighted=True),
    "experts-output-forest": make_experts_case(
        "multiclass", {"partition": "output", "experts": FOREST_EXPERT}, uses_blas=False
    ),
    "experts-output-boosting": make_experts_case(
        "regression", {"partition": "output", "experts": BOOSTING_EXPERT}, uses_blas=False
    ),
    "experts-output-stacking": make_experts_case(
        "binary", {"partition": "output", "experts": FOREST_EXPERT, "gate": "stack", "stack_fraction": 0.3}
    ),
    "experts-cross-validation": make_experts_case("regression", {"experts": ["linear", FOREST_EXPERT], "n_folds": 3}),
    "search-forest-out-of-bag": make_search_case(
        FOREST_CLASSIFIER,
        "binary",
        {"n_estimators": 20},
        param_grid={"max_features": [1, 3], "min_samples_leaf": [1, 10]},
    ),
    "search-forest-holdout": make_search_case(
        FOREST_REGRESSOR,
        "regression",
        {},
        param_grid={"n_estimators": [4, 8], "max_depth": [3, 6]},
        validation=0.25,
    ),
    "search-boosting": make_search_case(
        "GradientBoostingRegressor",
        "regression",
        {"max_iter": 8},
        param_grid={"learning_rate": [0.1, 0.3], "max_leaf_nodes": [4, 8]},
    ),
}


def fit_estimator(case: Case, dataset: Dataset) -> Any:
    estimator = getattr(daskforest, case.estimator_name)(**case.parameters, random_state=SEED, n_jobs=1)
    if case.search_parameters is not None:
        estimator = daskforest.ForestSearch(estimator, **case.search_parameters)
    sample_weight = dataset.sample_weight if case.is_weighted else None
    estimator.fit(dataset.X_train, dataset.y_train, sample_weight)
    if case.warm_start_parameters is not None:
        # A subset of the rows, so that the result differs from that of a single fit.
        estimator.set_params(warm_start=True, **case.warm_start_parameters)
        estimator.fit(dataset.X_train[100:], dataset.y_train[100:])
    return estimator


def compute_digest(result: Any) -> Any:
    """Return a digest of an array that is independent of its dtype and memory layout, or any other result as it is."""
    if isinstance(result, np.ndarray):
        return hashlib.sha256(json.dumps(result.tolist()).encode()).hexdigest()[:32]
    return result.item() if isinstance(result, np.generic) else result


def summarize_values(result: Any) -> list[float]:
    """Return evenly spaced values of `result`, then a position-weighted mean that depends on all of its values."""
    values = np.asarray(result, np.float64).ravel()
    if len(values) > SAMPLED_VALUE_COUNT:
        indices = np.arange(SAMPLED_VALUE_COUNT) * (len(values) - 1) // (SAMPLED_VALUE_COUNT - 1)
        values = np.append(values[indices], np.average(values, weights=1 + np.arange(len(values)) % 7))
    return [float(f"{value:.12g}") for value in values]


def collect_results(estimator: Any, names: tuple[str, ...], X: Any, summarize: Callable[[Any], Any]) -> Results:
    results = {}
    for name in names:
        attribute = getattr(estimator, name)
        results[name] = summarize(attribute(X) if callable(attribute) else attribute)
    return results


def compute_pin(case: Case) -> Pin:
    dataset = generate_dataset(case.feature_kind, case.target_kind)
    estimator = fit_estimator(case, dataset)
    exact = collect_results(estimator, case.exact, dataset.X_test, compute_digest)
    if case.has_exact_fingerprint:
        fitted_estimator = estimator if case.search_parameters is None else estimator.best_estimator_
        exact["fingerprint"] = fitted_estimator.forest_.fingerprint()
    approximate = collect_results(estimator, case.approximate, dataset.X_test, summarize_values)
    return {"exact": exact, "approximate": approximate}


def load_pins() -> dict[str, Pin]:
    return json.loads(PINS_PATH.read_text())


def regenerate_pins() -> None:
    pins = {case_id: compute_pin(case) for case_id, case in CASES.items()}
    PINS_PATH.write_text(json.dumps(pins, indent=1) + "\n")


@pytest.mark.parametrize("case_id", CASES)
def test_fit_matches_pin(case_id):
    case, expected = CASES[case_id], load_pins()[case_id]
    actual = compute_pin(case)
    assert actual["exact"] == expected["exact"]
    assert actual["approximate"] == {
        name: pytest.approx(values, rel=case.tolerance, abs=case.tolerance)
        for name, values in expected["approximate"].items()
    }


def test_pins_and_cases_have_equal_ids():
    assert set(load_pins()) == set(CASES)


if __name__ == "__main__":
    # As in tests/conftest.py, to share the kernel cache. Numba reads it on import, which the first fit triggers.
    os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
    regenerate_pins()
