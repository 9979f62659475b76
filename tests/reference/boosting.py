"""Reference implementation of gradient boosting, written from docs/boosting.md: floating point, one node at a time.

`parameters` is the dictionary that a boosting estimator's `get_params` returns.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from tests.reference.forest import iter_threshold_splits

_GAIN_TOLERANCE = 1e-9  # gains that differ by less are tied, and the earlier split wins


class _ReferenceLeaf(NamedTuple):
    """A leaf and its best split. `gain` is 0 if it has none."""

    rows: np.ndarray
    depth: int
    gain: float = 0
    child_rows: tuple[np.ndarray, ...] = ()


def _create_leaf(X_binned, gradients, hessians, parameters, rows, depth):
    """Return the leaf for `rows`, with the best split from an exhaustive search."""

    def compute_score(subset):
        return gradients[subset].sum() ** 2 / (hessians[subset].sum() + parameters["l2_regularization"])

    leaf = _ReferenceLeaf(rows, depth)
    if depth == parameters["max_depth"]:
        return leaf
    for column in X_binned[rows].T:
        for is_left in iter_threshold_splits(column):
            left, right = rows[is_left], rows[~is_left]
            gain = compute_score(left) + compute_score(right) - compute_score(rows)
            if min(len(left), len(right)) >= parameters["min_samples_leaf"] and gain > leaf.gain + _GAIN_TOLERANCE:
                leaf = _ReferenceLeaf(rows, depth, gain, (left, right))
    return leaf


def _grow_tree(X_binned, gradients, hessians, parameters):
    """Grow a tree best-first, and return the row indices of each leaf."""
    create_leaf = partial(_create_leaf, X_binned, gradients, hessians, parameters)
    leaves = [create_leaf(np.arange(len(X_binned)), 0)]
    while len(leaves) != parameters["max_leaf_nodes"]:
        gains = [leaf.gain for leaf in leaves]
        if max(gains) == 0:
            break
        parent = leaves.pop(np.argmax(gains))
        leaves += [create_leaf(rows, parent.depth + 1) for rows in parent.child_rows]
    return [leaf.rows for leaf in leaves]


def _prepare_loss(y, weights, loss):
    """Return the targets as [n_rows, n_outputs], the baseline, and the inverse link function (None for regression)."""
    if loss == "squared_error":
        return y[:, None], np.average(y, weights=weights), None
    log_class_weights = np.log(np.bincount(y, weights))
    one_hot = np.eye(y.max() + 1)[y]
    if len(log_class_weights) == 2:
        return one_hot[:, 1:], np.diff(log_class_weights), expit
    return one_hot, log_class_weights - log_class_weights.mean(), partial(softmax, axis=1)


def compute_fitted_scores(X_binned, y, weights, parameters):
    """Fit a model and return the raw scores of the training rows, as [n_rows, n_outputs]. Classes are 0, 1, ..."""
    targets, baseline, inverse_link = _prepare_loss(y, weights, parameters["loss"])
    scores = np.zeros(targets.shape) + baseline
    for _ in range(parameters["max_iter"]):
        predictions = inverse_link(scores) if inverse_link else scores.copy()
        for output_scores, predicted, actual in zip(scores.T, predictions.T, targets.T, strict=True):
            gradients = weights * (predicted - actual)
            hessians = weights * (predicted * (1 - predicted) if inverse_link else 1)
            for rows in _grow_tree(X_binned, gradients, hessians, parameters):
                leaf_value = -gradients[rows].sum() / (hessians[rows].sum() + parameters["l2_regularization"])
                output_scores[rows] += parameters["learning_rate"] * leaf_value
    return scores
