"""Draw the row sample that the genetic operators fit splits to, and derive the constants of the search.

The sample consists of the rows with the lowest random *priorities* (see `kernels.evolution.rows`). A priority depends
only on the seed, the row's index and its weight, so the sample does not depend on how the table is divided.
"""

import math
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.engine.context import TreeContext
from daskforest.engine.scan import BlockRange, TableScan
from daskforest.kernels.evolution.fitness import ComplexityPenalty
from daskforest.kernels.evolution.proposals import OperatorContext
from daskforest.kernels.evolution.rows import draw_sampling_priorities
from daskforest.kernels.evolution.split_sample import EvolutionFeatureInfo
from daskforest.learners.evolution.params import EvolutionParams
from daskforest.learners.evolution.shard_layout import (
    build_evolution_shard,
    compute_fixed_point_weights,
    select_oblique_features,
    to_dense_raw_block,
)
from daskforest.store.blocks import RawBlock, concatenate_blocks, find_numeric_features

_SAMPLE_VALUES = 2**20  # rows times features, within the next two limits
_MIN_SAMPLE_ROWS = 2**11
_MAX_SAMPLE_ROWS = 2**14

_MAX_DEFAULT_ALPHA = 0.005
_RELATIVE_ALPHA = 0.1  # of the error rate of predicting the most common class
_MIN_LEAF_GAIN_ROWS = 3  # so that isolating one mislabelled row never outweighs the penalty for a leaf

_MIN_SCALE, _MAX_SCALE = 1e-150, 1e150  # the square of a scale must be a finite, nonzero float
_DECIMAL_MULTIPLIERS = (1.0, 1e1, 1e2, 1e3, 1e4, 1e5)
_MAX_EXACT_INTEGER = 2**53
_FLOAT32_EPSILON = 2**-23


class _PrioritySample(NamedTuple):
    """The rows with the lowest priorities in some row range."""

    rows: RawBlock
    priorities: Array  # ascending; the earlier row wins a tie
    total_weight: int  # of the whole row range

    def merge(self, later: "_PrioritySample", max_rows: int) -> "_PrioritySample":
        """Return the sample of both row ranges. The rows of `later` must follow those of `self` in the table."""
        priorities = np.append(self.priorities, later.priorities)
        selected = np.argsort(priorities, kind="stable")[:max_rows]
        rows = concatenate_blocks([self.rows, later.rows]).take(selected)
        return _PrioritySample(rows, priorities[selected], self.total_weight + later.total_weight)


def compute_operator_sample_size(n_rows: int, n_features: int) -> int:
    """Return the maximum number of rows in the sample."""
    return min(n_rows, _MAX_SAMPLE_ROWS, max(_SAMPLE_VALUES // n_features, _MIN_SAMPLE_ROWS))


def build_operator_context(
    scan: TableScan, params: EvolutionParams, key: int
) -> tuple[OperatorContext, ComplexityPenalty]:
    """Read the table once, and return the inputs of the operators and of the fitness function."""
    context = scan.context
    rows, priorities, total_weight = _sample_table(scan, key)
    if rows.weights.sum() < total_weight:
        # In priority sampling, a row of low weight also represents the similar rows that were not drawn.
        rows = rows._replace(weights=np.maximum(rows.weights, math.ceil(1 / priorities[-1])))

    feature_info = _build_feature_info(context, params, rows)
    assert params.max_leaf_nodes is not None
    operator_context = OperatorContext(
        sample=build_evolution_shard(context, rows, is_sample=True),
        feature_info=feature_info,
        min_terms=2 if params.tree_type == "oblique" else 1,
        max_terms=min(params.max_terms, len(feature_info.numeric_to_feature_index)),
        max_category_bins=int(feature_info.n_bins[feature_info.is_categorical].max(initial=0)),
        max_nodes=2 * params.max_leaf_nodes - 1,
        max_depth=params.effective_max_depth,
        mutation_rate=float(params.mutation_rate),
        crossover_rate=float(params.crossover_rate),
    )
    alpha = _compute_default_alpha(context) if params.alpha is None else float(params.alpha)
    return operator_context, ComplexityPenalty(float(total_weight), alpha, float(params.term_cost))


def _sample_table(scan: TableScan, key: int) -> _PrioritySample:
    max_rows = compute_operator_sample_size(scan.table.n_rows, scan.context.schema.n_features)
    merged: _PrioritySample | None = None

    def add_sample(sample: _PrioritySample) -> None:
        nonlocal merged
        merged = sample if merged is None else merged.merge(sample, max_rows)

    tasks = scan.create_tasks(_sample_block_range, scan.runner.count_live_threads(), key=key, max_rows=max_rows)
    scan.runner.stream_results(tasks, add_sample)
    assert merged is not None
    return merged


def _sample_block_range(block_range: BlockRange, key: int, max_rows: int) -> _PrioritySample:
    merged: _PrioritySample | None = None
    for first_row, block in block_range.read_blocks():
        weights = compute_fixed_point_weights(block_range.context, block)
        priorities = np.empty(block.n_rows)
        draw_sampling_priorities(key, first_row, weights, priorities)
        priority_limit = np.inf
        if merged is not None and len(merged.priorities) == max_rows:
            priority_limit = merged.priorities[-1]
        candidates = np.flatnonzero(priorities < priority_limit)
        selected = candidates[np.argsort(priorities[candidates], kind="stable")[:max_rows]]
        rows = to_dense_raw_block(block_range.context, block.take(selected))
        sample = _PrioritySample(rows, priorities[selected], int(weights.sum()))
        merged = sample if merged is None else merged.merge(sample, max_rows)
    assert merged is not None
    return merged


def _build_feature_info(context: TreeContext, params: EvolutionParams, sample: RawBlock) -> EvolutionFeatureInfo:
    schema = context.schema
    oblique_features = select_oblique_features(schema, params)
    numeric_indices = np.full(schema.n_features, -1)
    numeric_indices[oblique_features] = np.arange(len(oblique_features))

    centers, scales, decimal_multipliers = np.empty((3, len(oblique_features)))
    for numeric_index, raw_column in enumerate(find_numeric_features(schema).searchsorted(oblique_features)):
        values = sample.raw_values[:, raw_column]
        centers[numeric_index], scales[numeric_index] = _estimate_center_and_scale(values)
        decimal_multipliers[numeric_index] = _find_decimal_multiplier(values)
    return EvolutionFeatureInfo(
        n_bins=schema.n_bins,
        is_categorical=context.split_config.is_categorical,
        feature_to_numeric_index=numeric_indices,
        numeric_to_feature_index=oblique_features,
        centers=centers,
        scales=scales,
        decimal_multipliers=decimal_multipliers,
    )


def _compute_default_alpha(context: TreeContext) -> float:
    """Return the penalty for a leaf. It is lower if one class dominates, as otherwise no split could outweigh it."""
    class_weights = context.weighting.compute_class_weight_sums(context.schema)
    baseline_error = 1 - class_weights.max() / math.fsum(class_weights)
    min_alpha = _MIN_LEAF_GAIN_ROWS / context.metadata.n_rows
    return float(min(_MAX_DEFAULT_ALPHA, max(_RELATIVE_ALPHA * baseline_error, min_alpha)))


def _estimate_center_and_scale(values: Array) -> tuple[float, float]:
    """Return the median of the finite values, and half the range of their central two thirds.

    Quantiles ignore outliers, and need no sum whose rounding could differ between platforms.
    """
    # Halving prevents overflow in a difference, and adding 0.0 turns -0.0 into 0.0.
    halves = np.sort(values[np.isfinite(values)]) / 2 + 0.0
    n_values = len(halves)
    if not n_values:
        return 0.0, 1.0
    scale = 1.0
    for n_tail_values in (n_values // 6, n_values // 100, 0):  # widen the range until it is not empty
        half_range = halves[-1 - n_tail_values] - halves[n_tail_values]
        if half_range:
            scale = half_range
            break
    return 2 * halves[n_values // 2], float(np.clip(scale, _MIN_SCALE, _MAX_SCALE))


def _find_decimal_multiplier(values: Array) -> float:
    """Return the smallest power of ten that makes the values integers, or infinity. They may have been float32."""
    values = values[np.abs(values) < _MAX_EXACT_INTEGER]
    for multiplier in _DECIMAL_MULTIPLIERS:
        if np.allclose(np.rint(values * multiplier) / multiplier, values, rtol=_FLOAT32_EPSILON, atol=0):
            return multiplier
    return math.inf
