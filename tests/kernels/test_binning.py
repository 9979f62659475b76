"""Binning by search trees, and the hash sets of distinct values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from daskforest.kernels.ingest.binning import (
    DistinctValueSets,
    bin_dense_values,
    build_edge_search_trees,
    collect_distinct_values,
)

FLOAT_COLUMNS = arrays(np.float64, st.integers(1, 300), elements=st.floats() | st.integers(-3, 3).map(float))


def compute_bin_indices(values, edges):
    trees = build_edge_search_trees(edges, np.array([0, len(edges)]), values.dtype)
    X_binned = np.empty((len(values), 1), np.uint16)
    bin_dense_values(values[:, None].copy(), np.zeros(1, int), trees, X_binned)
    return X_binned[:, 0]


@pytest.mark.parametrize("n_edges", [0, 1, 15, 16, 254, 255, 256, 4095, 4096, 65_534])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bin_indices_match_a_binary_search(n_edges, dtype):
    rng = np.random.default_rng(n_edges)
    edges = np.sort(rng.normal(size=n_edges))
    value_groups = [edges, np.nextafter(edges, np.inf), rng.normal(size=500), [np.inf, -np.inf, np.nan]]
    values = np.concatenate(value_groups).astype(dtype)
    expected = np.where(np.isnan(values), 0, 1 + np.searchsorted(edges, values))
    np.testing.assert_array_equal(compute_bin_indices(values, edges), expected)


@pytest.mark.parametrize("edge", [-1e300, -5e-324, 0.0, 5e-324, 1e300, -np.inf])
def test_float32_values_are_binned_by_edges_outside_the_float32_range(edge):
    values = np.array([-np.inf, -3e38, -1e-45, -0.0, 0, 1e-45, 3e38, np.inf], np.float32)
    expected = 1 + (values.astype(float) > edge)
    assert compute_bin_indices(values, np.array([edge])).tolist() == expected.tolist()


@given(FLOAT_COLUMNS, st.integers(1, 30))
def test_distinct_values_are_collected_up_to_max_size(values, max_size):
    sets = DistinctValueSets.allocate_sets(1, max_size)
    for batch in np.array_split(values, 3):
        collect_distinct_values(batch[:, None].copy(), sets)
    expected = np.unique(values[~np.isnan(values)])
    if len(expected) > max_size:
        assert sets.get_values(0) is None
    else:
        assert sorted(sets.get_values(0)) == list(expected)
