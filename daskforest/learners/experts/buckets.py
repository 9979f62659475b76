"""Shuffle a table's rows into a bucket for each expert and, with the stacking gate, a holdout bucket for each region.

engine/shuffle.py defines buckets, records and chunks. A bucket keeps the order of the table, so an expert does not
depend on how the table was divided into row ranges.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.schema import Schema
from daskforest.engine.shuffle import (
    Bucket,
    SegmentLocation,
    ShuffleConfig,
    ShuffledRows,
    SortedChunk,
    SortedRun,
    shuffle_rows,
)
from daskforest.kernels.experts.routing import draw_row_uniforms
from daskforest.learners.experts.params import ExpertParams
from daskforest.learners.experts.raw_scan import RawRangeReader, RawTableScan
from daskforest.learners.experts.regions import RegionPartition, argsort_by_group
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec
from daskforest.store.blocks import RawBlock, find_numeric_features

MAX_LINEAR_TASK_ROWS = 2**18  # of several buckets in one task, if each gets only a linear fit

_UNIFORM_TO_INTEGER_SCALE = 2**52


class BucketRouter(NamedTuple):
    """Maps rows to buckets. The experts' buckets are first, and the regions' holdout buckets follow."""

    regions: RegionPartition
    expert_starts: Array  # int64[n_regions + 1]: each region's range of experts
    stack_fraction: float  # of the rows, which go to the holdout buckets; 0 without the stacking gate
    key: int  # of the hash RNG
    record_dtype: np.dtype

    @property
    def n_experts(self) -> int:
        return int(self.expert_starts[-1])

    @property
    def n_buckets(self) -> int:
        return self.n_experts + len(self.regions) if self.stack_fraction else self.n_experts

    def assign_buckets(self, table_rows: Array, block: RawBlock) -> Array:
        """Return the bucket index of each row of `block`. `table_rows` are the rows' indices in the table."""
        region_indices = self.regions.assign_regions(block)
        if self.n_buckets == len(self.regions):
            return region_indices
        uniforms = np.empty(len(table_rows))
        draw_row_uniforms(self.key, table_rows, uniforms)
        expert_counts = np.diff(self.expert_starts)[region_indices]
        # The low bits of the random number select the expert, because the high bits select the holdout rows.
        expert_offsets = (uniforms * _UNIFORM_TO_INTEGER_SCALE).astype(np.int64) % expert_counts
        # A region with several experts holds out a smaller fraction, so that its holdout bucket is no larger.
        is_holdout = uniforms * expert_counts < self.stack_fraction
        holdout_buckets = self.n_experts + region_indices
        return np.where(is_holdout, holdout_buckets, self.expert_starts[region_indices] + expert_offsets)


def shuffle_into_buckets(
    scan: RawTableScan,
    router: BucketRouter,
    runner: Runner,
    location: SegmentLocation,
    segment_bytes: int,
    max_range_rows: int | None,
) -> AbstractContextManager[ShuffledRows]:
    """Return a context manager that shuffles the table. Tasks convert each bucket with `unpack_bucket`."""
    row_ranges = scan.compute_row_ranges(max_range_rows)

    def create_scan_tasks(function: Callable[..., object], /, **constants: object) -> list[TaskSpec]:
        return scan.create_tasks(function, row_ranges, router, **constants)

    # A chunk has the size of a segment, so no chunks have to be merged.
    sort_rows = partial(_sort_row_range, chunk_bytes=segment_bytes)
    config = ShuffleConfig(sort_rows, [router.record_dtype], location, segment_bytes)
    row_counts = [stop - start for start, stop in row_ranges]
    return shuffle_rows(config, create_scan_tasks, runner, "Shuffling rows", scan.runner, row_counts)


def build_record_dtype(schema: Schema, params: ExpertParams) -> np.dtype:
    """Return the dtype of a shuffled row. Raw values and weights have length 0 if they are not needed."""
    n_raw_values = len(find_numeric_features(schema)) if params.requires_raw_values else 0
    n_weights = 0 if schema.weights is None else 1
    target_type = (np.float64, (schema.target.n_targets,)) if params.task == "regression" else (np.uint16, ())
    return np.dtype(
        [
            ("raw_values", np.float64, (n_raw_values,)),
            ("weights", np.float64, (n_weights,)),
            ("target", *target_type),
            ("X_binned", schema.bin_dtype, (schema.n_features,)),
        ]
    )


def unpack_bucket(bucket: Bucket) -> RawBlock:
    """Copy the fields of a bucket's records into contiguous arrays."""
    (records,) = bucket
    return RawBlock(
        X_binned=records["X_binned"].copy(),
        target=records["target"].copy(),
        weights=records["weights"].copy().reshape(-1),
        raw_values=records["raw_values"].copy(),
    )


def _pack_records(block: RawBlock, record_dtype: np.dtype) -> Array:
    """Return the records as uint8[n_rows, record size], because NumPy moves structured items one field at a time."""
    records = np.empty(block.n_rows, record_dtype)
    fields = {
        "X_binned": block.X_binned,
        "target": block.target,
        "weights": block.weights,
        "raw_values": block.raw_values,
    }
    for name, values in fields.items():
        if records[name].size:
            records[name] = values.reshape(records[name].shape)
    return records.view(np.uint8).reshape(block.n_rows, record_dtype.itemsize)


def _sort_row_range(reader: RawRangeReader, router: BucketRouter, chunk_bytes: int) -> Iterator[SortedChunk]:
    """Yield a chunk whenever `chunk_bytes` of records have been read, and at the end of the row range."""
    chunk_ids = count(reader.row_range[0])  # unique, because a row range has no more chunks than rows
    pending_records: list[Array] = []
    pending_buckets: list[Array] = []

    def sort_pending_rows() -> SortedChunk:
        permutation, row_offsets = argsort_by_group(np.concatenate(pending_buckets), router.n_buckets)
        records = pending_records[0] if len(pending_records) == 1 else np.concatenate(pending_records)
        pending_records.clear()
        pending_buckets.clear()
        sorted_records = records.take(permutation, axis=0).reshape(-1).view(router.record_dtype)
        return SortedChunk(next(chunk_ids), [SortedRun.from_items([sorted_records], [row_offsets])])

    for table_rows, block in reader.read_blocks():
        pending_buckets.append(router.assign_buckets(table_rows, block))
        pending_records.append(_pack_records(block, router.record_dtype))
        if sum(records.nbytes for records in pending_records) >= chunk_bytes:
            yield sort_pending_rows()
    if pending_records:
        yield sort_pending_rows()
