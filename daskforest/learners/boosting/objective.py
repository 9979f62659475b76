"""A boosting loss in fixed point: the scales of its sums, its baseline and its leaf values.

Gradients and hessians are summed as integers, so the sums do not depend on how the rows are divided among threads.
Scores are in *score units* of `2**-scale_bits`. The *baseline* is the prediction of a model without trees.
"""

import math
import sys
from dataclasses import replace

import numpy as np

from daskforest.core.dtypes import MAX_SPLITS, Array
from daskforest.core.errors import DataError
from daskforest.core.schema import ColumnType
from daskforest.engine.context import TreeContext
from daskforest.kernels.boosting.losses import (
    ABSOLUTE_ERROR_LOSS,
    HESSIAN_BITS,
    LOGISTIC_LOSS,
    MAX_SHARD_ROWS,
    SOFTMAX_LOSS,
    SQUARED_ERROR_LOSS,
    BoostingLossConfig,
    BoostingTargets,
    compute_logarithms,
)
from daskforest.kernels.boosting.split_search import BoostingSplitConfig
from daskforest.learners.boosting.params import MAX_LEARNING_RATE, BoostingParams
from daskforest.model.metadata import TreeMetadata
from daskforest.store.blocks import Block

_SUM_BITS = 61  # the magnitude of any fixed-point sum stays below 2**61
_RESIDUAL_MARGIN_BITS = 9  # for residuals whose sum exceeds that of the targets' deviations from their center
_MAX_LOGIT_UPDATE = 16.0  # the Newton update is far too large for a rare class that is misclassified
_MAX_LOG_LOSS_HESSIAN = 0.25
_MIN_LEAF_HESSIAN = 1e-3  # for rows of typical weight
_MAX_L2_REGULARIZATION = 2.0**200  # in fixed point; keeps the split scores finite
_MIN_CLASS_FRACTION = 2.0**-52  # keeps the baseline of a class without weight finite


class BoostingObjective:
    """The loss and the tree constraints of one training run, in the form that the kernels take."""

    def __init__(self, context: TreeContext, warm_start_metadata: TreeMetadata | None) -> None:
        params = context.metadata.params
        assert isinstance(params, BoostingParams)
        self.context = context
        self.params = params
        self.loss_type = self._select_loss_type()
        scale_bits = self._compute_scale_bits()
        if warm_start_metadata is not None:  # the precision of existing trees can only be reduced
            scale_bits = min(scale_bits, warm_start_metadata.scale_bits)
        self.metadata = replace(context.metadata, scale_bits=scale_bits, weight_bits=0)
        self._loss_config = self._build_loss_config()
        self.split_config = self._build_split_config()

    def create_loss_config(self, baseline: tuple[float, ...] | float) -> BoostingLossConfig:
        """Return the kernels' configuration for a `baseline` in target units or logits."""
        baselines = self._loss_config.baseline + baseline  # broadcasts a scalar to all outputs
        return self._loss_config._replace(baseline=np.ldexp(baselines, self.metadata.scale_bits))

    def compute_class_baseline(self) -> tuple[float, ...]:
        """Return the log-odds of the second class or, for softmax, the centered log prior of each class."""
        class_weights = self.context.weighting.compute_class_weight_sums(self.metadata.schema)
        priors = np.maximum(class_weights / math.fsum(class_weights), _MIN_CLASS_FRACTION)
        log_priors = np.empty(len(priors))
        compute_logarithms(priors, log_priors)
        if self.loss_type == LOGISTIC_LOSS:
            return tuple(np.diff(log_priors).tolist())
        return tuple((log_priors - math.fsum(log_priors) / len(log_priors)).tolist())

    def encode_targets(self, block: Block) -> BoostingTargets:
        """Return the weights, and the class indices or the centered targets in score units."""
        weights = self.context.weighting.compute_sampling_rates(block)
        if not self.params.is_regression:
            return BoostingTargets(block.target.astype(np.float64), weights)
        deviations = self.context.get_target_values(block)[:, 0] - self.metadata.schema.target.centers
        if len(weights):  # `scale_bits` ignores rows of zero weight, so their targets could overflow
            deviations[weights == 0] = 0
        return BoostingTargets(np.ldexp(deviations, self.metadata.scale_bits, out=deviations), weights)

    def compute_newton_leaf_values(self, gradients: Array, hessians: Array, l2_regularization: float) -> Array:
        """Return the value of each leaf in score units, before the learning rate, from its fixed-point sums."""
        config = self._loss_config
        scale_ratio = config.hessian_scale / config.gradient_scale
        leaf_values = -gradients / np.maximum(hessians + l2_regularization, 1) * scale_ratio
        if self.params.is_regression:
            return leaf_values
        return leaf_values.clip(-_MAX_LOGIT_UPDATE, _MAX_LOGIT_UPDATE) / config.score_unit

    def encode_leaves(self, leaf_values: Array, row_counts: Array) -> Array:
        """Apply the learning rate, and return `Tree.leaves`: each leaf's row count, and its value times that count."""
        value_sums = np.rint(leaf_values * self.params.learning_rate * row_counts)
        if not np.abs(value_sums).sum() <= 2.0**_SUM_BITS:  # also true for NaN
            raise DataError(
                f"boosting diverges with learning_rate={self.params.learning_rate}: the leaf values far exceed the "
                "range of the target; lower learning_rate"
            )
        return np.column_stack([np.maximum(row_counts, 1), value_sums.astype(np.int64)])

    def unscale_loss(self, loss: float) -> float:
        """Convert a regression loss from score units to target units, at most the largest finite float."""
        unit_exponent = {SQUARED_ERROR_LOSS: 2, ABSOLUTE_ERROR_LOSS: 1}.get(self.loss_type, 0)
        with np.errstate(over="ignore"):
            return min(float(np.ldexp(loss, -unit_exponent * self.metadata.scale_bits)), sys.float_info.max)

    def _select_loss_type(self) -> int:
        if self.params.is_regression:
            return SQUARED_ERROR_LOSS if self.params.loss == "squared_error" else ABSOLUTE_ERROR_LOSS
        return LOGISTIC_LOSS if self.context.metadata.n_outputs == 2 else SOFTMAX_LOSS

    def _compute_scale_bits(self) -> int:
        """Return the highest precision at which the sum of a tree's leaf values over all rows cannot overflow."""
        schema, n_rows = self.context.schema, self.context.metadata.n_rows
        if not self.params.is_regression:
            return _SUM_BITS - (n_rows * int(_MAX_LOGIT_UPDATE * MAX_LEARNING_RATE)).bit_length()
        scale_bits = _SUM_BITS - _RESIDUAL_MARGIN_BITS - schema.target.deviation_bits
        if schema.weights is not None:  # one row of high weight can shift the scores of all rows
            scale_bits -= int(schema.weights.max_weight / schema.weights.total_weight * n_rows).bit_length()
        return scale_bits

    def _build_loss_config(self) -> BoostingLossConfig:
        """Choose scales at which gradient sums over the table and hessian sums over a shard cannot overflow."""
        n_rows = self.metadata.n_rows
        weight_bound = 1 << (self.context.weighting.max_sample_count - 1).bit_length()
        gradient_scale = 1.0  # the gradient of the squared error is already in score units
        if self.loss_type != SQUARED_ERROR_LOSS:
            gradient_scale = 2.0 ** (_SUM_BITS - n_rows.bit_length())
        hessian_scale = 2.0 ** (HESSIAN_BITS - (min(n_rows, MAX_SHARD_ROWS) - 1).bit_length())
        score_unit = 1.0
        if not self.params.is_regression:
            hessian_scale /= _MAX_LOG_LOSS_HESSIAN
            score_unit = 2.0**-self.metadata.scale_bits
        return BoostingLossConfig(
            loss_type=self.loss_type,
            baseline=np.zeros(self.metadata.n_raw_outputs),
            score_unit=score_unit,
            gradient_scale=gradient_scale / weight_bound,
            hessian_scale=hessian_scale / weight_bound,
        )

    def _build_split_config(self) -> BoostingSplitConfig:
        schema, weighting, params = self.context.schema, self.context.weighting, self.params
        hessian_scale = self._loss_config.hessian_scale
        l2_regularization = float(params.l2_regularization) / weighting.weight_per_count * hessian_scale
        return BoostingSplitConfig(
            bin_offsets=np.append(0, schema.n_bins.cumsum()),
            is_categorical=schema.column_types[schema.feature_columns] == ColumnType.CATEGORY,
            n_candidate_features=min(params.resolve_max_features(schema.n_features), schema.n_features),
            min_leaf_rows=params.resolve_min_samples_leaf(self.metadata.n_rows),
            min_leaf_hessian=math.ceil(_MIN_LEAF_HESSIAN * weighting.row_weight * hessian_scale),
            l2_regularization=min(l2_regularization, _MAX_L2_REGULARIZATION),
            max_depth=params.effective_max_depth,
            max_leaves=min(params.max_leaf_nodes or MAX_SPLITS, MAX_SPLITS),
            is_best_first=params.max_leaf_nodes is not None,
        )
