"""Slow reference implementations of explanations, computed directly from their definitions."""

from itertools import combinations
from math import comb

import numpy as np

from tests.reference.forest import MISSING_BIN, is_routed_left


def compute_shapley_values(estimator, X):
    """Return the SHAP values [n_rows, n_columns, n_outputs] of one tree on a DataFrame, by enumerating coalitions.

    A *coalition* is a set of columns whose values are known. At a split on any other column, both children are
    averaged by their training weight.
    """
    nodes = estimator.tree_
    ensemble = estimator.forest_
    leaf_indices = estimator.apply(X)
    node_values = nodes.value.reshape(nodes.node_count, -1)
    node_weights = nodes.weighted_n_node_samples
    used_columns = np.unique(nodes.feature[nodes.feature >= 0]).tolist()
    n_used = len(used_columns)
    is_left_by_node = _compute_split_decisions(ensemble, nodes, X)

    def compute_expectation(node, row, coalition):
        left, right = nodes.children_left[node], nodes.children_right[node]
        if left < 0:
            return node_values[node]
        if nodes.feature[node] in coalition:
            return compute_expectation(left if is_left_by_node[node][row] else right, row, coalition)
        weighted_sum = sum(node_weights[child] * compute_expectation(child, row, coalition) for child in (left, right))
        return weighted_sum / node_weights[node]

    coalitions = [frozenset(columns) for size in range(n_used + 1) for columns in combinations(used_columns, size)]
    result = np.zeros((len(X), ensemble.metadata.schema.n_columns, node_values.shape[1]))
    for row in range(len(X)):
        expectations = {coalition: compute_expectation(0, row, coalition) for coalition in coalitions}
        np.testing.assert_array_equal(expectations[frozenset(used_columns)], node_values[leaf_indices[row]])
        for coalition in coalitions:
            for column in set(used_columns) - coalition:
                shapley_weight = 1 / (n_used * comb(n_used - 1, len(coalition)))
                result[row, column] += shapley_weight * (expectations[coalition | {column}] - expectations[coalition])
    return result


def _compute_split_decisions(ensemble, nodes, X):
    """Return, for each split node, whether each row of the DataFrame `X` would go left there."""
    tree = ensemble.trees
    split_nodes = np.flatnonzero(nodes.children_left >= 0)
    is_left_by_node = {}
    for node, rule in zip(split_nodes, tree.splits["rule"], strict=True):
        column = nodes.feature[node]
        values = X.iloc[:, column]
        categories = ensemble.metadata.schema.categories.get(column)
        if categories is None:
            is_below_threshold = values.astype(float) <= nodes.threshold[node]
            is_left_by_node[node] = np.where(values.isna(), nodes.missing_go_to_left[node], is_below_threshold)
            continue
        # An unseen category takes the bin after those of the known categories.
        bin_indices = [
            MISSING_BIN if is_missing else 1 + [*categories, value].index(value)
            for value, is_missing in zip(values, values.isna(), strict=True)
        ]
        is_left_by_node[node] = [is_routed_left(bin_index, rule, tree.category_sets) for bin_index in bin_indices]
    return is_left_by_node


def predict_outputs(model, X):
    """Return a classifier's probabilities or a regressor's predictions, with shape [n_rows, n_outputs]."""
    outputs = model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)
    return outputs.reshape(len(outputs), -1)
