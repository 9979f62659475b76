"""Combine features that have few bins, so that one histogram update serves several of them.

A *bundle* is one column whose bin index is a mixed-radix number, with one digit for each of its features. After a
node's rows are accumulated, the kernel distributes each bundle bin to the bins of those features.
"""

import math
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.kernels.boosting.histogram import N_BUNDLE_BINS, GradientAccumulator

_MAX_BINS_PER_BUNDLE = 256  # so that a bin index fits one byte
_MAX_BUNDLES = N_BUNDLE_BINS // _MAX_BINS_PER_BUNDLE
_MIN_ROWS_PER_BIN = 128  # with fewer, distributing a bundle's sums takes longer than the bundle saves
_MAX_COLUMN_FRACTION = 0.75  # bundling must reduce the number of columns to at most this fraction


class FeatureBundles(NamedTuple):
    """A shard's rows with bundled columns, and the accumulator that builds the features' histograms from them."""

    X_bundled: Array  # [n_rows, n_columns], row-major; a feature outside any bundle keeps its own column
    accumulator: GradientAccumulator


def bundle_features(columns: Array, accumulator: GradientAccumulator) -> FeatureBundles | None:
    """Bundle `columns`, which holds bin indices as [n_features, n_rows]. Return None if that would save little."""
    n_features, n_rows = columns.shape
    min_bins = columns.min(axis=1)
    bin_counts = (columns.max(axis=1) - min_bins).astype(int) + 1
    groups = _group_features(bin_counts, min(_MAX_BINS_PER_BUNDLE, n_rows // _MIN_ROWS_PER_BIN))
    if len(groups) > _MAX_COLUMN_FRACTION * n_features:
        return None

    bundled_columns = np.empty((len(groups), n_rows), columns.dtype)
    bin_offsets = accumulator.bin_offsets.copy()
    first_bundle_bin = len(accumulator.bin_sums) // 2 - N_BUNDLE_BINS  # each bin has two sums
    bin_maps = []
    for column, group in enumerate(groups):
        if len(group) == 1:
            bundled_columns[column] = columns[group[0]]
            bin_offsets[column] = accumulator.bin_offsets[group[0]]
            continue
        bundled_columns[column] = 0
        bin_offsets[column] = first_bundle_bin + column * _MAX_BINS_PER_BUNDLE
        bundle_bins = np.arange(math.prod(bin_counts[group].tolist()))
        stride = 1
        for feature in group:
            # A stride of 256 would overflow uint8. It occurs only for a constant feature, whose digit is 0.
            typed_stride = columns.dtype.type(stride % _MAX_BINS_PER_BUNDLE)
            bundled_columns[column] += (columns[feature] - min_bins[feature]) * typed_stride
            digits = bundle_bins // stride % bin_counts[feature]
            feature_bins = accumulator.bin_offsets[feature] + min_bins[feature] + digits
            bin_maps.append(np.column_stack([bin_offsets[column] + bundle_bins, feature_bins]))
            stride *= int(bin_counts[feature])

    bundle_bin_map = np.concatenate(bin_maps).astype(np.int32)
    accumulator = accumulator._replace(bin_offsets=bin_offsets, n_features=len(groups), bundle_bin_map=bundle_bin_map)
    return FeatureBundles(np.ascontiguousarray(bundled_columns.T), accumulator)


def _group_features(bin_counts: Array, max_bundle_bins: int) -> list[list[int]]:
    """Group the features greedily in ascending order of bin count. Only the first `_MAX_BUNDLES` groups can grow."""
    groups: list[list[int]] = []
    for feature in np.argsort(bin_counts, kind="stable").tolist():
        can_extend = 0 < len(groups) <= _MAX_BUNDLES
        if can_extend and math.prod(bin_counts[groups[-1]].tolist()) * bin_counts[feature] <= max_bundle_bins:
            groups[-1].append(feature)
        else:
            groups.append([feature])
    return groups
