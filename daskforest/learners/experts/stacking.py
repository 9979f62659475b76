"""Fit the stacking gate: for each region, the weights of its experts, of its neighbors and of its mean.

The weights are fitted to the region's holdout bucket, whose rows no expert was fitted to.
"""

from collections.abc import Iterator

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.engine.shuffle import Bucket, ShuffledRows, group_buckets_by_size
from daskforest.learners.experts.buckets import MAX_LINEAR_TASK_ROWS, unpack_bucket
from daskforest.learners.experts.expert import compute_prediction_errors
from daskforest.learners.experts.mixture import ExpertMixture, StackingModel
from daskforest.learners.experts.thread_limits import limit_native_threads
from daskforest.runtime.resources import count_row_ranges
from daskforest.runtime.runner import Runner
from daskforest.store.blocks import RawBlock

_MAX_NNLS_ITERATIONS_PER_WEIGHT = 100


def fit_stacking_model(mixture: ExpertMixture, shuffled_rows: ShuffledRows, runner: Runner) -> StackingModel:
    """Fit the weights of all regions in parallel. The holdout buckets follow those of the experts."""
    neighbor_regions = mixture.regions.find_neighbor_regions(mixture.n_gated_regions)
    first_bucket = len(mixture.experts)
    mixture_task = runner.scatter_result(lambda: mixture)
    stage = runner.start_stage("Stacking", len(neighbor_regions))
    weights: list[Array] = []

    def collect_weights(group_weights: list[Array]) -> None:
        weights.extend(group_weights)
        stage.advance(len(group_weights))

    row_counts = shuffled_rows.row_counts[first_bucket:].tolist()
    groups = group_buckets_by_size(row_counts, count_row_ranges(runner.count_live_threads()), MAX_LINEAR_TASK_ROWS)
    tasks = (
        shuffled_rows.create_task(
            _fit_stacks,
            slice(first_bucket + group.start, first_bucket + group.stop),
            mixture_task,
            neighbor_regions=neighbor_regions[group],
        )
        for group in groups
    )
    runner.stream_results(tasks, collect_weights)
    return StackingModel(neighbor_regions, np.array(weights))


def _fit_stacks(buckets: Iterator[Bucket], mixture: ExpertMixture, neighbor_regions: Array) -> list[Array]:
    with limit_native_threads():
        return [
            _fit_region_weights(mixture, neighbors, rows)
            for neighbors, rows in zip(neighbor_regions, map(unpack_bucket, buckets), strict=True)
        ]


def _fit_region_weights(mixture: ExpertMixture, neighbors: Array, rows: RawBlock) -> Array:
    """Return a weight for each of `neighbors`, of which the first is the region itself, and a last one for its mean.

    They minimize the squared error, subject to being nonnegative with a sum of 1, so that probabilities stay valid.
    """
    from scipy.optimize import nnls

    n_weights = len(neighbors) + 1
    default_weights = np.zeros(n_weights)
    default_weights[0] = 1
    if not rows.n_rows:
        return default_weights
    errors = _compute_weighted_errors(mixture, neighbors, rows).reshape(n_weights, -1)
    error_scale = np.abs(errors[0]).max()
    if not error_scale or not np.isfinite(errors).all():
        return default_weights

    # The last equation asks for a sum of 1. The error is proportional to the weights, so it is enough to satisfy that
    # approximately: normalizing the solution gives the exact constrained optimum.
    system = np.column_stack([errors / (error_scale * np.sqrt(errors.shape[1])), np.ones(n_weights)]).T
    right_hand_side = np.zeros(len(system))
    right_hand_side[-1] = 1
    weights, _ = nnls(system, right_hand_side, maxiter=_MAX_NNLS_ITERATIONS_PER_WEIGHT * n_weights)

    weight_change = weights / weights.sum() - default_weights
    output_gains = -(weight_change @ errors / error_scale * (errors[0] / error_scale))  # to first order
    row_gains = output_gains.reshape(rows.n_rows, -1).sum(axis=1)
    return default_weights + _compute_shrinkage_factor(row_gains) * weight_change


def _compute_weighted_errors(mixture: ExpertMixture, neighbors: Array, rows: RawBlock) -> Array:
    """Return float64[len(neighbors) + 1, n_rows, n_outputs]: the errors, times the square root of the row weights."""
    errors = np.empty((len(neighbors) + 1, rows.n_rows, mixture.metadata.n_outputs))
    for index, region_index in enumerate(neighbors.tolist()):
        errors[index] = compute_prediction_errors(mixture.predict_with_region(region_index, rows), rows.target)
    mean_predictions = np.tile(mixture.region_means[neighbors[0]], (rows.n_rows, 1))
    errors[-1] = compute_prediction_errors(mean_predictions, rows.target)
    if len(rows.weights):
        errors *= np.sqrt(rows.weights)[:, None]
    return errors


def _compute_shrinkage_factor(row_gains: Array) -> float:
    """Return the fraction of the weight change to apply: 0 if the total gain is within one standard error of 0."""
    total_gain = row_gains.sum()
    if total_gain > 0:
        return max(0.0, 1 - float(np.square(row_gains / total_gain).sum()))
    return 0.0
