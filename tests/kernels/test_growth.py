"""Compare every node that the forest kernels grow with an exhaustive search by the reference implementation."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskforest.core.dtypes import Tree
from daskforest.core.params import BinningParams
from daskforest.engine.context import TreeContext
from daskforest.ingestion.binning import open_profiled_source
from daskforest.learners.forest.learner import RANDOM_FOREST
from daskforest.learners.forest.local_grower import grow_trees
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs
from daskforest.runtime.runner import create_local_runner
from tests.reference import forest as reference

TOLERANCE = 1e-9


class GrownTree(NamedTuple):
    """A tree, and the inputs from which the reference implementation can recompute each of its nodes."""

    context: TreeContext
    tree: Tree
    root_key: int
    X_binned: np.ndarray
    targets: np.ndarray  # class labels, or fixed-point regression targets
    weights: np.ndarray  # each row's count in the bootstrap sample


class ReferenceSplit(NamedTuple):
    impurity_decrease: float
    feature: int
    is_left: np.ndarray


def grow_tree(X, y, params, binning, seed):
    n_rows = len(y)
    request = ColumnRequest(categorical=binning.categorical_features)
    with open_profiled_source(Inputs(X, y), request, binning, params.task, create_local_runner(1, None)) as source:
        table = source.to_memory()
    context = TreeContext(table.schema, n_rows, params, seed)
    rows = context.build_kernel_rows(table.full_block)
    seeds = context.derive_tree_seeds(0, table)
    n_draws = params.compute_bootstrap_size(n_rows)
    if n_draws:
        weights = [reference.draw_poisson_count(seeds.bootstrap_key, row, n_draws / n_rows) for row in range(n_rows)]
    else:
        weights = [1] * n_rows
    targets = rows.by_row.targets if params.is_regression else rows.labels.astype(int)
    tree = grow_trees(rows, context, [seeds])[0]
    return GrownTree(context, tree, seeds.root_key, table.full_block.X_binned, targets, np.array(weights))


def find_reference_split(grown, rows, features):
    """Return the first of the best threshold splits of `rows` on `features`, or None if there is no valid split."""
    criterion = grown.context.metadata.params.criterion
    targets, weights = grown.targets[rows], grown.weights[rows]
    splits = [
        ReferenceSplit(reference.compute_impurity_decrease(targets, weights, is_left, criterion), feature, is_left)
        for feature in features
        for is_left in reference.iter_threshold_splits(grown.X_binned[rows, feature])
        if min(is_left.sum(), (~is_left).sum()) >= grown.context.split_config.min_samples_leaf
    ]
    return max(splits, key=lambda split: split.impurity_decrease, default=None)


def assert_leaf_statistics(grown, leaf_index, rows):
    targets, weights = grown.targets[rows], grown.weights[rows]
    n_classes = len(grown.context.metadata.classes)
    expected = np.bincount(targets, weights, n_classes) if n_classes else [weights.sum(), (weights * targets).sum()]
    assert reference.get_leaf_statistics(grown.tree, leaf_index, n_classes) == list(expected)


def assert_every_node_is_optimal(grown):
    config = grown.context.split_config
    criterion = grown.context.metadata.params.criterion
    min_decrease = config.min_impurity_decrease * grown.weights.sum()
    pending = [(reference.to_nested_tuples(grown.tree), np.flatnonzero(grown.weights), grown.root_key, 0)]
    while pending:
        node, rows, key, depth = pending.pop()
        X_binned, targets, weights = grown.X_binned[rows], grown.targets[rows], grown.weights[rows]
        permutation = reference.compute_feature_permutation(key, X_binned.shape[1])
        varying_features = [feature for feature in permutation if len(set(X_binned[:, feature])) > 1]
        candidate_features = varying_features[: config.max_features]
        can_split = depth < config.max_depth and len(rows) >= config.min_samples_split and len(set(targets)) > 1
        expected = find_reference_split(grown, rows, candidate_features) if can_split else None
        if not isinstance(node, tuple):
            assert expected is None or expected.impurity_decrease < min_decrease * (1 + TOLERANCE)
            assert_leaf_statistics(grown, node, rows)
            continue

        split, left, right = node
        rule = split["rule"]
        column = X_binned[:, split["feature"]]
        is_left = route_bins(column, rule, grown.tree)
        decrease = reference.compute_impurity_decrease(targets, weights, is_left, criterion)
        assert split["feature"] in candidate_features
        assert min(is_left.sum(), (~is_left).sum()) >= config.min_samples_leaf
        assert float(decrease) == pytest.approx(float(expected.impurity_decrease), rel=TOLERANCE, abs=TOLERANCE)
        assert decrease >= min_decrease * (1 - TOLERANCE) - TOLERANCE
        if criterion == "gini":  # these scores are exact, so ties must break as documented
            assert split["feature"] == expected.feature
            assert (is_left == expected.is_left).all()
        if column.min() > reference.MISSING_BIN:
            midpoint = (int(column[is_left].max()) + int(column[~is_left].min())) // 2
            assert rule >> reference.PAYLOAD_SHIFT == midpoint
            is_left_heavier = 2 * weights[is_left].sum() >= weights.sum()
            assert reference.is_routed_left(reference.MISSING_BIN, rule, None) == is_left_heavier
        pending.append((left, rows[is_left], reference.mix_key(key, reference.LEFT_CHILD_SALT), depth + 1))
        pending.append((right, rows[~is_left], reference.mix_key(key, reference.RIGHT_CHILD_SALT), depth + 1))


def route_bins(bin_indices, rule, tree):
    return np.array([reference.is_routed_left(bin_index, rule, tree.category_sets) for bin_index in bin_indices])


def make_noisy_table(seed, n_rows, n_features, max_distinct_values, missing_fraction, criterion, n_classes):
    rng = np.random.default_rng(seed)
    n_distinct_values = rng.integers(1, max_distinct_values + 1, n_features)
    X = rng.integers(n_distinct_values, size=(n_rows, n_features)).astype(float)
    signal = X[:, 0] / max_distinct_values + rng.random(n_rows)
    X[rng.random(X.shape) < missing_fraction] = np.nan
    y = np.round(signal, 1) if criterion == "squared_error" else (signal * n_classes / 2).astype(int)
    return X, y


@pytest.mark.parametrize(
    ("criterion", "n_classes"), [("gini", 2), ("gini", 5), ("entropy", 2), ("entropy", 4), ("squared_error", 0)]
)
@given(
    seed=st.integers(0, 1000),
    n_rows=st.integers(1, 70),
    n_features=st.sampled_from([1, 3, 7, 18]),
    max_distinct_values=st.sampled_from([2, 5, 40]),
    missing_fraction=st.sampled_from([0, 0.2]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "max_features": st.sampled_from([1, 2, 5, None]),
            "max_depth": st.integers(1, 4),
            "min_samples_leaf": st.integers(2, 6),
            "min_samples_split": st.integers(3, 12),
            "min_impurity_decrease": st.sampled_from([0.0013, 0.017]),
            "max_samples": st.sampled_from([0.5, 3.0]),
        },
    ),
)
def test_every_node_has_the_best_split(
    criterion, n_classes, seed, n_rows, n_features, max_distinct_values, missing_fraction, options
):
    X, y = make_noisy_table(seed, n_rows, n_features, max_distinct_values, missing_fraction, criterion, n_classes)
    task = "classification" if n_classes else "regression"
    params = RANDOM_FOREST.create_params(task, {"criterion": criterion, "max_features": 3, **options})
    assert_every_node_is_optimal(grow_tree(X, y, params, BinningParams(), seed))


@pytest.mark.parametrize(("max_bins", "expected_dtype"), [(255, np.uint8), (1000, np.uint16)])
@pytest.mark.parametrize(("criterion", "n_classes"), [("gini", 2), ("gini", 20), ("squared_error", 0)])
def test_large_nodes_have_the_best_split_with_either_bin_dtype(criterion, n_classes, max_bins, expected_dtype):
    X, y = make_noisy_table(1, 500, 3, 5000, 0.02, criterion, n_classes)
    params = RANDOM_FOREST.create_params(
        "classification" if n_classes else "regression", {"max_features": 2, "bootstrap": False}
    )
    grown = grow_tree(X, y, params, BinningParams(max_bins), 0)
    assert grown.context.metadata.schema.bin_dtype == expected_dtype
    assert_every_node_is_optimal(grown)


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("seed", range(5))
def test_categorical_split_uses_the_best_subset(task, seed):
    n_bins = 7  # six categories and the missing value
    rng = np.random.default_rng(seed)
    categories = rng.integers(n_bins, size=30_000)
    y = (rng.random(n_bins)[categories] > rng.random(len(categories))).astype(int)
    X = np.where(categories == 0, np.nan, categories)[:, None]
    params = RANDOM_FOREST.create_params(task, {"bootstrap": False, "max_depth": 1})
    grown = grow_tree(X, y, params, BinningParams(categorical_features=[0]), seed)
    column = grown.X_binned[:, 0]

    def compute_decrease(is_left):
        return reference.compute_impurity_decrease(grown.targets, grown.weights, is_left, params.criterion)

    subsets = (subset for size in range(1, n_bins // 2 + 1) for subset in combinations(range(n_bins), size))
    expected_decrease = max(compute_decrease(np.isin(column, subset)) for subset in subsets)
    rule = grown.tree.splits[0]["rule"]
    is_left = route_bins(column, rule, grown.tree)
    assert compute_decrease(is_left) == expected_decrease
    unseen_category_bin = n_bins
    is_left_heavier = 2 * is_left.sum() >= len(y)
    assert reference.is_routed_left(unseen_category_bin, rule, grown.tree.category_sets) == is_left_heavier


def test_tree_depth_is_limited_only_by_the_row_count():
    n_rows = 3000
    X = np.arange(float(n_rows))[:, None]
    y = np.arange(n_rows) % 2
    params = RANDOM_FOREST.create_params("classification", {"bootstrap": False})
    tree = grow_tree(X, y, params, BinningParams(4000), 0).tree
    assert len(tree.leaves) == n_rows
    assert not tree.splits["n_left"].any()
