"""Finish trees out of core: shuffle the in-bag rows into a bucket for each open node, and grow its subtree from that.

engine/shuffle.py defines buckets, records, runs and chunks. Here a chunk is one block, with a run for each tree. A
record holds a row's packed sample, its regression targets and its bin indices. The record of a sparse row holds the
number of its *entries* (feature and bin index) instead, and the entries are a second array of the bucket.

`engine.context` defines variants: parameter sets that are trained together.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.sparse

from daskforest.core.dtypes import ROW_MASK, Array, Tree, create_row_major_view
from daskforest.core.paths import is_local
from daskforest.engine.context import KernelRows, SubtreeRoot, TreeContext, create_row_and_column_views
from daskforest.engine.plan import TreePlan
from daskforest.engine.scan import BlockRange, RoutedSamples, TableScan, route_rows
from daskforest.engine.shuffle import (
    Bucket,
    ShuffleConfig,
    SortedChunk,
    SortedRun,
    group_buckets_by_size,
    shuffle_rows,
)
from daskforest.kernels.forest.level_pass import RoutingTable, concatenate_sample_ranges, copy_rows
from daskforest.learners.forest import planner
from daskforest.learners.forest.local_grower import SubtreeGrower
from daskforest.learners.forest.partial_tree import PartialTreeNode, build_routing_tables
from daskforest.model.pruning import prune_subtree
from daskforest.runtime.memory import release_freed_memory
from daskforest.runtime.resources import count_row_ranges
from daskforest.runtime.tasks import TaskSpec
from daskforest.store.blocks import Block


def grow_subtrees_from_buckets(
    scan: TableScan,
    nodes: Sequence[PartialTreeNode],
    plan: TreePlan,
    stage_prefix: str,
    consume: Callable[[Tree], None],
) -> None:
    """Grow the subtree of each node, and pass it to `consume`, in order. `nodes` must be grouped by tree."""
    runner = scan.runner
    config = _create_shuffle_config(scan, plan, len(nodes))
    n_threads = runner.count_live_threads()
    n_row_ranges = count_row_ranges(n_threads)
    # Every subtree task depends on every scan task whose segments stay on a worker, so those are kept few.
    n_scan_tasks = n_row_ranges if config.location == "disk" else n_threads
    routing_tables = runner.broadcast_value(build_routing_tables(nodes))
    roots = [
        SubtreeRoot(node.key, node.depth, node.partial_tree.tree_weight, node.partial_tree.variant_index)
        for node in nodes
    ]
    groups = group_buckets_by_size([node.n_rows for node in nodes], n_row_ranges, plan.local_rows)

    def create_scan_tasks(function: Callable[..., object], /, **constants: object) -> list[TaskSpec]:
        return scan.create_tasks(function, n_scan_tasks, routing_tables, **constants)

    def consume_subtrees(subtrees: list[Tree]) -> None:
        stage.advance(len(subtrees))
        while subtrees:  # each is removed from the list, so that it is freed as soon as it is consumed
            consume(subtrees.pop(0))

    with shuffle_rows(config, create_scan_tasks, runner, f"{stage_prefix}: sorting rows") as shuffled_rows:
        release_freed_memory()
        stage = runner.start_stage(f"{stage_prefix}: finishing subtrees", len(nodes))
        tasks = (
            shuffled_rows.create_task(
                _grow_subtrees, group, scan.context_task, roots=roots[group], gpu_bytes=plan.task_gpu_bytes
            )
            for group in groups
        )
        runner.stream_results(tasks, consume_subtrees)
        release_freed_memory()


def _create_shuffle_config(scan: TableScan, plan: TreePlan, n_buckets: int) -> ShuffleConfig:
    dtypes = _build_bucket_dtypes(scan.context, scan.is_sparse)
    if not scan.runner.resources.has_shared_scratch:
        return ShuffleConfig(_sort_blocks, dtypes, "workers", segment_bytes=math.inf)
    # A segment need not be larger than it takes for the average bucket's byte range to be read efficiently.
    range_bytes = planner.LOCAL_RANGE_BYTES if is_local(scan.runner.scratch_root) else planner.REMOTE_RANGE_BYTES
    return ShuffleConfig(_sort_blocks, dtypes, "disk", segment_bytes=min(plan.segment_bytes, n_buckets * range_bytes))


def _build_bucket_dtypes(context: TreeContext, is_sparse: bool) -> list[np.dtype]:
    """Return the record dtype, followed by the entry dtype if the table is sparse."""
    schema = context.schema
    sample_fields = [("packed_sample", np.int64, ()), ("targets", np.int64, (context.n_targets,))]
    if not is_sparse:
        return [np.dtype([("bin_indices", schema.bin_dtype, (schema.n_features,)), *sample_fields])]
    record_dtype = np.dtype([("n_entries", np.uint32, ()), *sample_fields])
    entry_dtype = np.dtype([("feature", np.int32), ("bin_index", schema.bin_dtype)])
    return [record_dtype, entry_dtype]


def _sort_blocks(block_range: BlockRange, routing_tables: list[RoutingTable]) -> Iterator[SortedChunk]:
    """Yield the in-bag rows of each block, sorted by tree and then by the node that they reach."""
    context = block_range.context
    blocks = block_range.read_kernel_rows()
    for block_index, (first_row, block, rows) in zip(block_range.block_indices, blocks, strict=True):
        routed_trees = route_rows(context, first_row, rows, routing_tables)
        yield SortedChunk(block_index, [_pack_records(context, block, rows, routed) for routed in routed_trees])


def _pack_records(context: TreeContext, block: Block, rows: KernelRows, routed: RoutedSamples) -> SortedRun:
    """Copy one tree's in-bag rows of `block` into records, sorted by node."""
    node_row_counts = routed.sample_ranges["stop"] - routed.sample_ranges["start"]
    record_offsets = np.cumsum(np.append(0, node_row_counts))
    packed_samples = np.empty(record_offsets[-1], np.int64)
    concatenate_sample_ranges(routed.packed_samples, routed.sample_ranges, packed_samples)

    is_sparse = not isinstance(block.X_binned, np.ndarray)
    dtypes = _build_bucket_dtypes(context, is_sparse)
    records = np.empty(len(packed_samples), dtypes[0])
    records["packed_sample"] = packed_samples
    if context.n_targets:
        records["targets"] = rows.by_row.targets.reshape(block.n_rows, -1).take(packed_samples & ROW_MASK, axis=0)
    if not is_sparse:
        destination = create_row_major_view(view_binned_matrix(records), np.empty(0, np.int64))
        copy_rows(packed_samples, rows.by_row, context.schema.n_features, destination)
        return SortedRun.from_items([records], [record_offsets])

    selected_rows = block.X_binned[packed_samples & ROW_MASK]
    records["n_entries"] = np.diff(selected_rows.indptr)
    entries = np.empty(selected_rows.nnz, dtypes[1])
    entries["feature"] = selected_rows.indices
    entries["bin_index"] = selected_rows.data
    return SortedRun.from_items([records, entries], [record_offsets, selected_rows.indptr[record_offsets]])


def _grow_subtrees(
    buckets: Iterator[Bucket], context: TreeContext, roots: list[SubtreeRoot], gpu_bytes: int
) -> list[Tree]:
    """Grow the subtree of each root from its bucket. `gpu_bytes` is the GPU memory budget, or 0 to use the CPU."""
    if not gpu_bytes:
        # Unlike `zip`, `next` keeps no reference to a bucket while the following one is read.
        return [_grow_subtree(context, root, *next(buckets)) for root in roots]
    from daskforest.learners.forest.cuda.grower import grow_subtrees_on_gpu

    return grow_subtrees_on_gpu(context, roots, [records for (records,) in buckets], gpu_bytes)


def _grow_subtree(context: TreeContext, root: SubtreeRoot, records: Array, entries: Array | None = None) -> Tree:
    """Grow and prune one subtree, with the bucket as its table."""
    schema = context.schema
    n_rows = len(records)
    grower = SubtreeGrower(context, n_rows, None if entries is None else len(entries))

    # Replace each sample's row index in its block by its row index in the bucket.
    packed_samples = grower.get_sample_buffer(root.depth)[:n_rows]
    np.bitwise_and(records["packed_sample"], ~ROW_MASK, out=packed_samples)
    packed_samples |= np.arange(n_rows, dtype=np.uint32)

    if entries is None:
        X_binned = view_binned_matrix(records)
    else:
        row_offsets = np.cumsum(np.insert(records["n_entries"], 0, 0), dtype=np.int32)
        csr_arrays = (entries["bin_index"].copy(), entries["feature"].copy(), row_offsets)
        X_binned = scipy.sparse.csr_array(csr_arrays, (n_rows, schema.n_features))
    with_columns = entries is not None and len(entries) > schema.n_features
    views = create_row_and_column_views(X_binned, records["targets"].flatten(), schema, with_columns=with_columns)
    metadata, split_config = context.variants[root.variant_index]
    subtree = grower.grow_subtree(*views, n_rows, root.depth, root.key, root.tree_weight, split_config)
    return prune_subtree(subtree, metadata, root.tree_weight)


def view_binned_matrix(records: Array) -> Array:
    """View records whose first field is "bin_indices" as a matrix. Its last columns are the other fields' bytes."""
    bin_dtype = records.dtype["bin_indices"].base
    return records.view(bin_dtype).reshape(len(records), records.itemsize // bin_dtype.itemsize)
