"""The forest planner's choice of strategy and sizes, and its errors."""

import re
from dataclasses import replace

import pytest
from dask.utils import parse_bytes
from hypothesis import given
from hypothesis import strategies as st

from daskforest import ResourceError
from daskforest.ingestion.table_shape import TableShape
from daskforest.learners.forest.learner import RANDOM_FOREST
from daskforest.learners.forest.planner import plan_forest
from daskforest.runtime.resources import Resources

LARGE_SHAPE = TableShape(n_rows=100_000_000, n_features=28, bin_index_bytes=1, max_n_bins=256, n_statistics=2)
PARAMS = RANDOM_FOREST.create_params("classification", {"max_depth": 16})
FREE_DISK_BYTES = 10**12


def test_a_table_that_fits_is_grown_from_the_root_without_scratch():
    plan = plan_forest(LARGE_SHAPE, PARAMS, Resources(2, 64 * 10**9), FREE_DISK_BYTES)
    assert (plan.in_memory, plan.scratch_bytes, plan.trees_per_batch) == (True, 0, 100)


def test_more_memory_increases_local_rows():
    small, large = (
        plan_forest(LARGE_SHAPE, PARAMS, Resources(2, budget_bytes), FREE_DISK_BYTES) for budget_bytes in (10**8, 10**9)
    )
    assert not large.in_memory
    assert small.local_rows < large.local_rows < LARGE_SHAPE.n_rows


def test_scratch_space_limits_the_trees_per_routing_pass():
    ample_disk_plan, small_disk_plan = (
        plan_forest(LARGE_SHAPE, PARAMS, Resources(2, 10**9), disk) for disk in (FREE_DISK_BYTES, 8 * 10**9)
    )
    assert small_disk_plan.trees_per_routing_pass < ample_disk_plan.trees_per_routing_pass
    assert small_disk_plan.scratch_bytes <= 8 * 10**9
    with pytest.raises(ResourceError, match=r"needs 5\.\d GB of scratch space.*4\.0 GB free.*--work-dir"):
        plan_forest(LARGE_SHAPE, PARAMS, Resources(2, 10**9), 4 * 10**9)


@pytest.mark.parametrize(("n_trees", "n_batches"), [(1, 1), (40, 1), (65, 2), (100, 3)])
def test_tree_batches_have_similar_sizes(n_trees, n_batches):
    plan = plan_forest(LARGE_SHAPE, replace(PARAMS, n_estimators=n_trees), Resources(2, 10**9), FREE_DISK_BYTES)
    assert n_batches - 0.5 < n_trees / plan.trees_per_batch <= n_batches


def test_a_large_cluster_reads_its_buckets_in_long_ranges():
    shape = LARGE_SHAPE._replace(n_rows=10**10)
    plan = plan_forest(shape, PARAMS, Resources(8, 10**10, n_workers=200), float("inf"))
    record_bytes = shape.compute_record_bytes(PARAMS)
    routed_bytes = plan.trees_per_routing_pass * shape.estimate_in_bag_rows(PARAMS) * record_bytes
    n_segments = max(8 * 200, routed_bytes / plan.segment_bytes)  # at least one for each thread
    mean_bucket_bytes = plan.local_rows / 2 * record_bytes
    assert mean_bucket_bytes / n_segments > 10**5


@given(
    shape=st.builds(
        TableShape,
        st.sampled_from([1, 1000, 10**6, 10**10]),
        st.sampled_from([1, 28, 4096]),
        st.just(2),
        st.sampled_from([3, 256, 65_536]),
        st.sampled_from([2, 1000]),
        n_entries=st.sampled_from([None, 10**4]),
        is_weighted=st.booleans(),
        block_rows=st.none(),
        source_row_bytes=st.integers(0, 1000),
        rotation_bytes=st.integers(0, 10**9),
    ),
    n_threads=st.sampled_from([1, 16]),
    budget_bytes=st.sampled_from([10**6, 10**8, 10**10]),
)
def test_a_plan_fits_its_budget_or_the_error_names_a_sufficient_one(shape, n_threads, budget_bytes):
    try:
        plan_forest(shape, PARAMS, Resources(n_threads, budget_bytes), 10**18)
    except ResourceError as error:
        budget_bytes = parse_bytes(re.search(r"at least (.*) of memory.*raise memory_limit", str(error))[1])
    assert plan_forest(shape, PARAMS, Resources(n_threads, budget_bytes), 10**18).memory_bytes <= budget_bytes
