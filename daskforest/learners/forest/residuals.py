"""Collect the out-of-bag residuals of a sample of training rows, from which a regression forest predicts quantiles.

The sample is routed through each tree as its fragments pass to the sink, so no tree is read a second time. For the
first trees, the accumulator also records *leaf entries*: which leaves some of the tree's out-of-bag rows reach.
`kernels.explain.neighbors` defines their format, and uses them to find the sampled rows that are near a new row.
"""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array, DenseOrSparseView, Tree
from daskforest.engine.scan import BlockRange, TableScan
from daskforest.engine.weighting import is_out_of_bag_biased, sum_always_in_bag_rates
from daskforest.ingestion.profiling import sample_row_indices
from daskforest.kernels.explain.neighbors import ROW_INDEX_BITS, record_leaf_assignments, sample_leaf_entries
from daskforest.model.artifacts import OutOfBagResiduals
from daskforest.model.metadata import TreeMetadata
from daskforest.model.noise import fit_noise_model, predict_noise_scales
from daskforest.model.tree_ensemble import TreeEnsemble, find_leaf_indices
from daskforest.model.trees import TreeFragments, build_stump, is_split_only_fragment
from daskforest.store.blocks import Block, concatenate_blocks

_TABLE_ROWS_PER_SAMPLED_ROW = 8
_MIN_SAMPLED_ROWS = 2**13
_MAX_SAMPLED_ROWS = 2**14
_MAX_SAMPLED_VALUES = 2**21  # reduces the sample of a wide table, but not below _MIN_WIDE_SAMPLED_ROWS
_MIN_WIDE_SAMPLED_ROWS = 2**10

_MAX_RECORDED_TREES = 128  # that get leaf entries
_MAX_LEAF_ENTRIES = 2**17  # in all trees
# Sampling rates are clipped to this. Otherwise a row that is almost never out of bag would get all entries of a tree.
_MAX_SAMPLING_RATE = 5.0


class _ResidualSample(NamedTuple):
    """What one task reads from its blocks."""

    sampled_rows: Block
    target_bounds: Array  # float64[n, n_targets]: the minimum and maximum of each block
    rate_sums: Array  # `sum_always_in_bag_rates` over all rows


class ResidualAccumulator:
    """Accumulates the out-of-bag predictions for the sample, tree by tree."""

    def __init__(self, scan: TableScan, metadata: TreeMetadata) -> None:
        """Read the sample in one pass. The blocks of `scan` must have the bin indices of `metadata.schema`."""
        self._context = scan.context
        self._table = scan.table
        self._metadata = metadata
        sample_size = _compute_sample_size(metadata.n_rows, metadata.schema.n_features)
        self._row_indices = sample_row_indices(metadata.n_rows, sample_size)
        tasks = scan.create_tasks(
            _read_residual_sample, scan.runner.count_live_threads(), row_indices=self._row_indices
        )
        blocks, target_bounds, rate_sums = zip(*scan.runner.run_tasks(tasks), strict=True)
        self._sample = concatenate_blocks(blocks).make_writable()
        self._target_bounds = _compute_column_bounds(np.concatenate(target_bounds))
        self._is_biased = is_out_of_bag_biased(np.sum(rate_sums, axis=0))

        n_rows = self._sample.n_rows
        self._sampling_rates = self._context.weighting.compute_sampling_rates(self._sample)
        self._entry_weights = np.ones(n_rows)
        if len(self._sampling_rates):  # a row is out of bag with probability exp(-rate), which its weight must offset
            self._entry_weights = self._sampling_rates * np.exp(self._sampling_rates.clip(max=_MAX_SAMPLING_RATE))
        # The sample count at which each row is out of bag. No count is -1, so a row of weight 0 is never predicted.
        self._out_of_bag_counts = np.where(self._entry_weights > 0, 0, -1)

        self.first_tree_index = 0  # earlier trees are not accumulated
        self._prediction_sums = np.zeros((n_rows, metadata.n_outputs))
        self._prediction_counts = np.zeros(n_rows, np.int64)
        self._leaf_by_row = np.zeros(n_rows, np.int64)  # in the latest tree
        self._leaf_entries: list[Array] = []  # ascending, for each recorded tree
        self._get_sample_view = lru_cache(1)(self._build_sample_view)  # consecutive trees share a rotation

    def _build_sample_view(self, tree_index: int) -> DenseOrSparseView:
        """Return the sample as this tree reads it."""
        _, view = next(self._metadata.iter_tree_views(self._sample.X_binned, range(tree_index, tree_index + 1)))
        return view

    @cached_property
    def bootstrap_digest(self) -> str:
        """A digest that changes with the table's rows, their order, or the distribution of the bootstrap samples."""
        digest = hashlib.sha256(f"{self._metadata.n_rows} {self._context.weighting.n_draws}".encode())
        X_binned = self._sample.X_binned
        bin_indices = X_binned if isinstance(X_binned, np.ndarray) else X_binned.data
        for array in (self._sample.target, self._sampling_rates, bin_indices):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def apply_warm_start(self, earlier_model: TreeEnsemble) -> None:
        """Skip the earlier trees unless they have the same digest, because their out-of-bag rows are then unknown."""
        bootstrap_record = (earlier_model.artifacts.history or {}).get("bags") or {}
        if bootstrap_record.get("key") == self.bootstrap_digest:
            self.first_tree_index = bootstrap_record["first_tree"]
        else:
            self.first_tree_index = len(earlier_model)

    def accumulate_tree(self, tree_index: int, fragments: TreeFragments) -> Iterator[Tree]:
        """Yield `fragments` unchanged. The tree is accumulated once the iterator is exhausted."""
        params = self._metadata.params
        bootstrap_key = self._context.derive_tree_seeds(tree_index, self._table).bootstrap_key
        counts = self._context.weighting.draw_sample_counts(bootstrap_key, self._row_indices, self._sampling_rates)
        (out_of_bag_rows,) = (counts == self._out_of_bag_counts).nonzero()
        if tree_index < self.first_tree_index:
            out_of_bag_rows = out_of_bag_rows[:0]
        view = self._get_sample_view(params.get_first_tree_index(params.get_rotation_index(tree_index)))

        row_stack = [out_of_bag_rows]  # the rows that reach each pending node; the next fragment's are on top
        first_leaf = 0
        for fragment in fragments:
            rows = row_stack.pop()
            if is_split_only_fragment(fragment):
                is_right = find_leaf_indices(build_stump(fragment), view, rows) > 0
                row_stack += [rows[is_right], rows[~is_right]]
            else:
                record_leaf_assignments(
                    fragment,
                    rows,
                    find_leaf_indices(fragment, view, rows),
                    first_leaf,
                    self._prediction_sums,
                    self._prediction_counts,
                    self._leaf_by_row,
                )
                first_leaf += len(fragment.leaves)
            yield fragment

        n_recorded_trees = min(params.n_estimators, _MAX_RECORDED_TREES)
        if tree_index < n_recorded_trees:
            entries = np.empty(min(len(out_of_bag_rows), _MAX_LEAF_ENTRIES // n_recorded_trees), np.int64)
            phase = (tree_index + 0.5) / n_recorded_trees  # so that different trees select different rows
            sample_leaf_entries(out_of_bag_rows, self._entry_weights, self._leaf_by_row, phase, entries)
            entries.sort()
            self._leaf_entries.append(entries)

    def _compute_entry_offsets(self) -> Array:
        return np.cumsum([0, *map(len, self._leaf_entries)], dtype=np.int64)

    def get_state(self) -> dict[str, Array]:
        """Return a copy of everything accumulated so far, for a checkpoint. It is valid only between trees."""
        return {
            "residual_sums": self._prediction_sums.copy(),
            "residual_votes": self._prediction_counts.copy(),
            "residual_starts": self._compute_entry_offsets(),
            "residual_entries": np.concatenate(self._leaf_entries),
        }

    def restore_state(self, state: Mapping[str, Array]) -> None:
        """Continue from a result of `get_state`. If a key is missing, raise KeyError and change nothing."""
        prediction_sums = state["residual_sums"].copy()
        prediction_counts = state["residual_votes"].copy()
        self._leaf_entries = np.split(state["residual_entries"], state["residual_starts"][1:-1])
        self._prediction_sums = prediction_sums
        self._prediction_counts = prediction_counts

    def build_residuals(self) -> OutOfBagResiduals | None:
        """Return the residuals, or None if no sampled row was out of bag or if high-weight rows almost never are."""
        if self._is_biased:
            return None
        entries = np.concatenate(self._leaf_entries)
        if not len(entries):
            return None
        counts = self._prediction_counts
        predictions = self._metadata.convert_raw_predictions(self._prediction_sums, counts.clip(1)[:, None])
        values = self._context.get_target_values(self._sample) - predictions
        values[counts == 0] = 0  # no entry refers to these rows
        leaf_indices = (entries >> ROW_INDEX_BITS).astype(np.uint32)
        row_indices = entries.astype(np.uint16)  # the low ROW_INDEX_BITS

        X_binned = self._sample.X_binned
        schema = self._metadata.schema
        predicted_rows = np.flatnonzero(counts)
        noise_model = fit_noise_model(X_binned[predicted_rows], values[predicted_rows], schema)
        noise_arrays: tuple[Array, ...] = ()
        if noise_model is not None:
            noise_arrays = (*noise_model, predict_noise_scales(X_binned, *noise_model, schema))
        return OutOfBagResiduals(
            values, self._target_bounds, self._compute_entry_offsets(), leaf_indices, row_indices, *noise_arrays
        )


def _compute_sample_size(n_rows: int, n_features: int) -> int:
    """Return a size that depends only on the table's shape, so that the model does not depend on the machine."""
    preferred_rows = min(max(n_rows // _TABLE_ROWS_PER_SAMPLED_ROW, _MIN_SAMPLED_ROWS), _MAX_SAMPLED_ROWS)
    width_limited_rows = max(_MAX_SAMPLED_VALUES // n_features, _MIN_WIDE_SAMPLED_ROWS)
    return min(n_rows, preferred_rows, width_limited_rows)


def _compute_column_bounds(values: Array) -> Array:
    """Return [2, n_targets], the minimum and maximum of each column, or `values` itself if it has no rows."""
    return np.array([values.min(axis=0), values.max(axis=0)]) if len(values) else values


def _read_residual_sample(block_range: BlockRange, row_indices: Array) -> _ResidualSample:
    context = block_range.context
    sampled_blocks = []
    target_bounds = []
    rate_sums = np.zeros(2)
    for first_row, block in block_range.read_blocks():
        start, stop = row_indices.searchsorted([first_row, first_row + block.n_rows])
        sampled_blocks.append(block.take(row_indices[start:stop] - first_row))
        rate_sums += sum_always_in_bag_rates(context.weighting.compute_sampling_rates(block), _MAX_SAMPLING_RATE)
        targets = context.get_target_values(block)
        target_bounds.append(_compute_column_bounds(targets[block.weights > 0] if len(block.weights) else targets))
    return _ResidualSample(concatenate_blocks(sampled_blocks), np.concatenate(target_bounds), rate_sums)
