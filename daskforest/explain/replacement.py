"""Measure how a statistic of the predictions changes when one column of each row is replaced.

Permutation importance replaces a value by that of another row, and partial dependence by a grid value. Each row has
several *variants*, one per repeat or grid point, and each variant takes its value from a row of `ReplacementValues`.
A *slot* is the index of a feature among those that are replaced.

There are two methods with the same result. *Retraversal* (kernels/explain/retraversal.py) descends only from the
splits at which a new value takes the other branch. *Full prediction* predicts every modified row from the root.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError, ParameterError
from daskforest.core.params import is_integer_value, validate_parameter
from daskforest.core.schema import Schema
from daskforest.explain.context import ExplainedModel, ExplanationContext, ExplanationTask
from daskforest.explain.rows import EncodedRows
from daskforest.kernels.explain.retraversal import (
    FeatureReplacements,
    PredictionChanges,
    accumulate_prediction_changes,
    create_retraversal_workspace,
)
from daskforest.model.encoder import create_binned_view
from daskforest.model.metadata import TreeMetadata
from daskforest.model.rotation import to_dense_binned
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.selection import Header
from daskforest.store.blocks import BinnedMatrix

_MAX_RETRAVERSAL_SPLIT_FRACTION = 0.11  # if the mean replaced feature has more of the splits, full prediction is faster
_STATISTIC_BATCH_VALUES = 2**16  # the outputs whose statistic is computed at once, so that they stay in the CPU cache
_GOLDEN_RATIO = 0.6180339887498949  # its multiples modulo 1 are evenly distributed

_VALUE_BYTES = 8  # float64 or int64
_CHANGE_INDEX_BYTES = 17  # per row and slot: the flag `may_have_changed`, and two int64 indices of that entry
_STATISTIC_BATCH_COPIES = 8  # the temporary arrays of a statistic's function
_SUM_COPIES = 4  # a task's sums, the total over all tasks, and a copy of each


class RowStatistic:
    """A statistic that is summed over rows by weight. This base class sums a vector for each row."""

    def __init__(self, function: Callable[[Array, Array], Array]) -> None:
        """`function` maps outputs[n_rows, n_variants, n_outputs] and targets to [n_rows, n_variants, n_values]."""
        self.function = function
        self.sum_bytes = 0  # the size of the sums for one slot and variant, if that is not negligible

    def sum_values(self, values: Array, weights: Array) -> Array:
        """Return the weighted sums [n_sums] of `values[n_rows, n_values]`."""
        return (values * weights[:, None]).sum(axis=0)

    def add_changes(self, sums: Array, slots: Array, baseline_values: Array, values: Array, weights: Array) -> None:
        """Add the change from `baseline_values[i]` to `values[i]` to `sums[slots[i]]`, with weight `weights[i]`.

        `sums` is [n_slots, n_variants, n_sums], `slots` is ascending, and `baseline_values` has one variant.
        """
        slot_starts = np.flatnonzero(np.diff(slots, prepend=-1))
        sums[slots[slot_starts]] += np.add.reduceat((values - baseline_values) * weights[:, None, None], slot_starts)


class HistogramStatistic(RowStatistic):
    """A weighted histogram. The function's values are bin indices, of which a row may have several."""

    def __init__(self, function: Callable[[Array, Array], Array], n_bins: int) -> None:
        super().__init__(function)
        self._n_bins = n_bins
        self.sum_bytes = _VALUE_BYTES * n_bins

    def sum_values(self, values: Array, weights: Array) -> Array:
        return np.bincount(values.ravel(), weights.repeat(values.shape[1]), self._n_bins)

    def add_changes(self, sums: Array, slots: Array, baseline_values: Array, values: Array, weights: Array) -> None:
        rows, variants, value_indices = np.nonzero(values != baseline_values)
        offsets = (slots[rows] * sums.shape[1] + variants) * self._n_bins
        flat_sums = sums.reshape(-1)
        np.add.at(flat_sums, offsets + values[rows, variants, value_indices], weights[rows])
        np.subtract.at(flat_sums, offsets + baseline_values[rows, 0, value_indices], weights[rows])


class ReplacementValues(NamedTuple):
    """The rows from which replacement values are taken."""

    X_binned: BinnedMatrix  # [n_replacement_rows, n_features]
    get_raw_column: Callable[[int], Array]  # returns float64[n_replacement_rows] for a replaced column


class ReplacementResult(NamedTuple):
    """The means of a statistic over the rows, by weight."""

    baseline_means: Array  # [n_sums], without any replacement
    mean_changes: Array  # [n_columns, n_variants, n_sums]
    n_rows: int  # the rows that contributed


class _ReplacementConfig(NamedTuple):
    """The argument that all tasks of a pass share."""

    features: Array  # by slot
    replacement_bins: BinnedMatrix  # [n_replacement_rows, n_features]
    replacement_raw_values: dict[int, Array]  # by feature, for the replaced features that occur in an oblique split
    replacement_indices: Array  # see `evaluate_replacements`
    statistic: RowStatistic
    max_tree_depth: int
    uses_full_prediction: bool
    class_fractions: Array | None  # the fraction of each class's rows to use, and then of unknown labels

    @property
    def n_slots(self) -> int:
        return len(self.features)

    @property
    def n_variants(self) -> int:
        return self.replacement_indices.shape[1]

    def get_replacement_indices(self, rows: EncodedRows) -> Array:
        """Return int64[n_rows, n_variants]: the replacement row of each variant of `rows`."""
        return self.replacement_indices[rows.row_indices % len(self.replacement_indices)].astype(np.int64)


@dataclass
class _StatisticSums:
    """Weighted sums over some of the rows. Each sum is 0 until an array is added to it."""

    baseline_sums: Array | float = 0.0  # [n_sums]
    change_sums: Array | float = 0.0  # [n_slots, n_variants, n_sums]
    total_weight: float = 0.0
    n_rows: int = 0

    def merge(self, other: "_StatisticSums") -> None:
        self.baseline_sums += other.baseline_sums
        self.change_sums += other.change_sums
        self.total_weight += other.total_weight
        self.n_rows += other.n_rows


def resolve_column_indices(schema: Schema, columns: Sequence[str | int]) -> list[int]:
    """Return the distinct indices of `columns`, each of which is a name in the training table or an index."""
    validate_parameter("columns", columns, isinstance(columns, Collection) and not isinstance(columns, str), "a list")
    for column in columns:
        if not isinstance(column, str) and not is_integer_value(column, 0, schema.n_columns - 1):
            raise ParameterError(
                f"a column must be a name or an index from 0 to {schema.n_columns - 1}, not {column!r}"
            )
    header = Header([schema.get_column_name(index) for index in range(schema.n_columns)], "the model")
    indices = [header.find(column) if isinstance(column, str) else int(column) for column in columns]
    return list(dict.fromkeys(indices))


def evaluate_replacements(
    context: ExplanationContext,
    stage_name: str,
    columns: Array,
    replacement_values: ReplacementValues,
    replacement_indices: Array,
    statistic: RowStatistic,
    max_rows: int | None,
    class_fractions: Array | None = None,
) -> ReplacementResult:
    """Replace each of `columns` in turn, and return the changes in `statistic`. An unused column has changes of 0.

    `replacement_indices` is [n, n_variants]. Variant v of the table's row i takes its value from the row
    `replacement_indices[i % n, v]` of `replacement_values`. `class_fractions` subsamples each class, and reweights
    its rows so that the means stay unbiased.
    """
    model = context.model
    is_used = np.isin(columns, model.used_columns)
    used_columns = columns[is_used]
    features = model.metadata.schema.feature_columns.searchsorted(used_columns)
    oblique_columns = _get_oblique_columns(model.metadata)
    raw_values = {
        feature: replacement_values.get_raw_column(column)
        for feature, column in zip(features.tolist(), used_columns.tolist(), strict=True)
        if column in oblique_columns
    }
    config = _ReplacementConfig(
        features=features,
        replacement_bins=replacement_values.X_binned,
        replacement_raw_values=raw_values,
        replacement_indices=replacement_indices,
        statistic=statistic,
        max_tree_depth=model.max_depth,
        uses_full_prediction=_should_use_full_prediction(context, features),
        class_fractions=class_fractions,
    )
    row_bytes = _estimate_row_bytes(model, config)
    task_bytes = _estimate_task_bytes(model, config, len(columns))

    sums = _StatisticSums()
    context.run_task(ExplanationTask(stage_name, _sum_statistic, config, row_bytes, task_bytes), max_rows, sums.merge)
    if not sums.n_rows:
        raise DataError("no row can be scored: each has a sample weight of 0, or is in every tree's bootstrap sample")
    change_sums = np.asarray(sums.change_sums)
    mean_changes = np.zeros((len(columns), *change_sums.shape[1:]))
    mean_changes[is_used] = change_sums / sums.total_weight
    return ReplacementResult(np.asarray(sums.baseline_sums) / sums.total_weight, mean_changes, sums.n_rows)


def _get_oblique_columns(metadata: TreeMetadata) -> set[int]:
    return set(metadata.oblique_splits.used_columns.tolist()) if metadata.oblique_splits else set()


def _should_use_full_prediction(context: ExplanationContext, features: Array) -> bool:
    """Retraversal saves no work if a column affects a large fraction of the splits, as it does in a rotated tree."""
    model = context.model
    if model.metadata.params.has_rotations or model.metadata.oblique_splits:
        return True
    is_out_of_bag = context.bootstrap_replay is not None
    is_sparse = context.source.table.n_entries is not None
    if is_out_of_bag or is_sparse or isinstance(model, StoredTreeEnsemble):  # each makes full prediction slow
        return False
    split_counts = model.split_counts
    return split_counts[features].sum() > _MAX_RETRAVERSAL_SPLIT_FRACTION * len(features) * split_counts.sum()


def _estimate_change_bytes(model: TreeEnsemble, config: _ReplacementConfig) -> int:
    """Return the size of one row's `PredictionChanges`."""
    return config.n_slots * (_VALUE_BYTES * config.n_variants * model.metadata.n_outputs + _CHANGE_INDEX_BYTES)


def _estimate_row_bytes(model: TreeEnsemble, config: _ReplacementConfig) -> int:
    metadata = model.metadata
    variant_bytes = _VALUE_BYTES  # the index of its replacement row
    if config.uses_full_prediction:  # each variant is then a row, with its own tree mask
        n_values = metadata.schema.n_features + 2 * len(_get_oblique_columns(metadata)) + 2 * metadata.n_outputs
        variant_bytes += _VALUE_BYTES * n_values + len(model)
    return _estimate_change_bytes(model, config) + config.n_variants * variant_bytes


def _estimate_task_bytes(model: TreeEnsemble, config: _ReplacementConfig, n_columns: int) -> int:
    sum_bytes = _estimate_change_bytes(model, config) + n_columns * config.n_variants * config.statistic.sum_bytes
    slot_table_bytes = 4 * model.metadata.schema.n_features  # int32
    statistic_batch_bytes = _STATISTIC_BATCH_COPIES * _VALUE_BYTES * _STATISTIC_BATCH_VALUES
    task_bytes = _SUM_COPIES * sum_bytes + slot_table_bytes + statistic_batch_bytes + config.replacement_indices.nbytes
    if isinstance(model, StoredTreeEnsemble):  # a tree's fragments, and their concatenation
        task_bytes += 2 * model.max_tree_bytes
    return task_bytes


def _sum_statistic(
    explained_model: ExplainedModel, tiles: Iterator[EncodedRows], config: _ReplacementConfig
) -> _StatisticSums:
    """Sum the statistic and its changes over one row range. Rows that no tree predicts are ignored."""
    model = explained_model.model
    metadata = model.metadata
    statistic = config.statistic
    compute_changes = _compute_changes_by_prediction if config.uses_full_prediction else _compute_changes_by_retraversal
    batch_size = 1 + _STATISTIC_BATCH_VALUES // (config.n_variants * metadata.n_raw_outputs)
    sums = _StatisticSums()
    for rows in _subsample_classes(tiles, config.class_fractions):
        tree_mask = explained_model.compute_tree_mask(rows)
        changes = compute_changes(model, rows, tree_mask, config)
        tree_counts = tree_mask.sum(axis=0)
        weights = np.where(tree_counts > 0, rows.weights, 0.0)
        tree_counts = np.maximum(tree_counts, 1)[:, None, None]

        baseline_outputs = metadata.convert_raw_predictions(changes.baseline_sums[:, None], tree_counts)
        baseline_values = statistic.function(baseline_outputs, rows.targets)
        baseline_sums = statistic.sum_values(baseline_values[:, 0], weights)
        sums.baseline_sums += baseline_sums
        sums.total_weight += weights.sum()
        sums.n_rows += int(np.count_nonzero(weights))
        if not isinstance(sums.change_sums, np.ndarray):
            sums.change_sums = np.zeros((config.n_slots, config.n_variants, len(baseline_sums)))

        deltas = changes.deltas.reshape(rows.n_rows, config.n_slots, config.n_variants, metadata.n_raw_outputs)
        changed_slots, changed_rows = changes.may_have_changed.T.nonzero()  # transposed, so that the slots ascend
        for start in range(0, len(changed_rows), batch_size):
            slots = changed_slots[start : start + batch_size]
            indices = changed_rows[start : start + batch_size]
            raw_predictions = deltas[indices, slots] + changes.baseline_sums[indices, None]
            outputs = metadata.convert_raw_predictions(raw_predictions, tree_counts[indices])
            values = statistic.function(outputs, rows.targets[indices])
            statistic.add_changes(sums.change_sums, slots, baseline_values[indices], values, weights[indices])
    return sums


def _subsample_classes(tiles: Iterator[EncodedRows], class_fractions: Array | None) -> Iterator[EncodedRows]:
    """Yield non-empty tiles, with rows selected by their index alone and weighted by 1 / their class's fraction."""
    if class_fractions is None:
        yield from tiles
        return
    for rows in tiles:
        fractions = class_fractions[rows.targets]
        selection = np.flatnonzero(rows.row_indices * _GOLDEN_RATIO % 1 < fractions)
        if len(selection):
            yield rows._replace(weights=rows.weights / fractions).select_rows(selection)


def _allocate_changes(model: TreeEnsemble, n_rows: int, config: _ReplacementConfig) -> PredictionChanges:
    n_raw_outputs = model.metadata.n_raw_outputs
    return PredictionChanges(
        baseline_sums=np.zeros((n_rows, n_raw_outputs)),
        deltas=np.zeros((n_rows * config.n_slots * config.n_variants, n_raw_outputs)),
        may_have_changed=np.zeros((n_rows, config.n_slots), bool),
    )


def _compute_changes_by_retraversal(
    model: TreeEnsemble, rows: EncodedRows, tree_mask: Array, config: _ReplacementConfig
) -> PredictionChanges:
    schema = model.metadata.schema
    changes = _allocate_changes(model, rows.n_rows, config)
    feature_slots = np.full(schema.n_features, -1, np.int32)
    feature_slots[config.features] = np.arange(config.n_slots)
    # Copies are writable and contiguous, so the two views have the same Numba type.
    no_targets = np.empty(0, np.int64)
    view = create_binned_view(rows.X_binned.copy(), no_targets, schema)
    replacement_view = create_binned_view(config.replacement_bins.copy(), no_targets, schema)
    replacements = FeatureReplacements(replacement_view, config.get_replacement_indices(rows), feature_slots)
    for tree_slice, tree_batch in model.iter_loaded_batches():
        accumulate_prediction_changes(
            tree_batch.trees,
            tree_batch.tree_offsets,
            view,
            tree_mask[tree_slice],
            replacements,
            model.metadata.get_leaf_value_mode(tree_slice.start or 0),
            create_retraversal_workspace(config.max_tree_depth, config.n_slots, config.n_variants),
            changes,
        )
    return changes


def _compute_changes_by_prediction(
    model: TreeEnsemble, rows: EncodedRows, tree_mask: Array, config: _ReplacementConfig
) -> PredictionChanges:
    metadata = model.metadata
    X_binned = to_dense_binned(rows.X_binned, metadata.schema.zero_bin_indices)
    replacement_bins = to_dense_binned(config.replacement_bins, metadata.schema.zero_bin_indices)
    replacement_indices = config.get_replacement_indices(rows)
    changes = _allocate_changes(model, rows.n_rows, config)
    changes.baseline_sums[:] = model.predict_raw(X_binned, tree_mask)
    changes.may_have_changed[:] = True
    deltas = changes.deltas.reshape(rows.n_rows, config.n_slots, config.n_variants, metadata.n_raw_outputs)

    X_variants = X_binned.repeat(config.n_variants, axis=0)
    variant_tree_mask = tree_mask.repeat(config.n_variants, axis=1)
    for slot, feature in enumerate(config.features):
        original_bins = X_variants[:, feature].copy()
        X_variants[:, feature] = replacement_bins[replacement_indices.reshape(-1), feature]
        X_modified = X_variants
        if feature in config.replacement_raw_values:
            raw_values = config.replacement_raw_values[feature][replacement_indices]
            X_modified = _recompute_oblique_splits(metadata, X_variants, rows, feature, raw_values)
        raw_predictions = model.predict_raw(X_modified, variant_tree_mask).reshape(deltas[:, slot].shape)
        deltas[:, slot] = raw_predictions - changes.baseline_sums[:, None]
        X_variants[:, feature] = original_bins
    return changes


def _recompute_oblique_splits(
    metadata: TreeMetadata, X_variants: Array, rows: EncodedRows, feature: int, feature_values: Array
) -> Array:
    """Return a copy of `X_variants` whose oblique splits use the raw `feature_values[n_rows, n_variants]`.

    The outcomes of oblique splits are bin indices, which follow those of the schema's features.
    """
    schema = metadata.schema
    oblique_splits = metadata.oblique_splits
    assert oblique_splits is not None
    raw_values = oblique_splits.select_used_columns(rows.raw_values).repeat(feature_values.shape[1], axis=0)
    used_column_index = oblique_splits.used_columns.searchsorted(schema.feature_columns[feature])
    raw_values[:, used_column_index] = feature_values.reshape(-1)
    oblique_bins = oblique_splits.compute_bin_indices(raw_values, X_variants.dtype)
    return np.hstack([X_variants[:, : schema.n_features], oblique_bins])
