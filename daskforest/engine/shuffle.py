"""The shuffle: one scan sorts a table's rows into buckets, and later tasks each process a few whole buckets.

A learner supplies a function that sorts the rows of one row range, and a function that processes buckets.

- A *record* is one row, as an item of a structured dtype that the learner defines.
- A *bucket* is the rows with one destination, such as a tree node or an expert, in table order. It has one array for
  each dtype of the shuffle: the records, and optionally more (the entries of sparse rows).
- A *run* is rows that are sorted by bucket, and covers a consecutive range of buckets.
- A *chunk* is consecutive table rows, as one or more runs that together cover all buckets.
- A *segment* is consecutive chunks, merged into one run. A bucket consists of one byte range of every segment.

Segments are files in a scratch directory, results of tasks on the workers, or arrays in this process. A segment has a
deterministic name and content and is never modified, so any task can run twice. Rows are moved as bytes, because NumPy
copies structured arrays one field at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.filesystem import open_atomic_write, read_byte_ranges, write_file
from daskforest.core.paths import Location
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec, create_constant_task, create_task, mark_as_shard

Result = TypeVar("Result")

Bucket = Sequence[Array]  # one array for each of `ShuffleConfig.dtypes`
SegmentLocation = Literal["memory", "disk", "workers"]
_BucketRanges = list[list[Array]]  # for each array of one bucket, views of its bytes in several segments

_MIN_GROUP_ROWS = 2**18  # up to this many rows in one task, the scheduling overhead is significant


class SortedRun(NamedTuple):
    """Rows that are sorted by bucket."""

    contents: Sequence[Array]  # for each dtype, the bytes of its items: uint8[n_bytes]
    byte_offsets: Array  # int64[n_buckets + 1, n_dtypes]: where each bucket starts in each of `contents`

    @classmethod
    def from_items(cls, arrays: Sequence[Array], item_offsets: Sequence[Array]) -> "SortedRun":
        """Wrap contiguous structured `arrays` without a copy. `item_offsets[i]` delimits the buckets in `arrays[i]`."""
        item_sizes = np.array([array.itemsize for array in arrays], np.int64)
        return cls([array.view(np.uint8) for array in arrays], np.column_stack(item_offsets) * item_sizes)

    def split_by_bucket(self, array_index: int, buckets: slice | None = None) -> list[Array]:
        """Return a view of `contents[array_index]` for each of `buckets`, or for every bucket."""
        offsets = self.byte_offsets if buckets is None else self.byte_offsets[buckets.start : buckets.stop + 1]
        content = self.contents[array_index]
        return [content[start:stop] for start, stop in pairwise(offsets[:, array_index].tolist())]


class SortedChunk(NamedTuple):
    """Consecutive table rows, sorted by bucket. In all chunks of a shuffle, the runs cover the same buckets."""

    chunk_id: int  # unique in the shuffle, and the same if the task runs again
    runs: Sequence[SortedRun]


class ShuffleConfig(NamedTuple):
    """How a learner's rows map to buckets, and where the sorted rows are stored."""

    # Called in each scan task with that task's arguments. It must yield at least one chunk.
    sort_rows: Callable[..., Iterator[SortedChunk]]
    dtypes: Sequence[np.dtype]  # the record dtype is first
    location: SegmentLocation
    segment_bytes: float  # a segment ends with the chunk that reaches this size, or with the row range


class ScanTaskFactory(Protocol):
    """Returns the tasks of a scan in table order. Each calls `function(*scan_arguments, config=config)`."""

    def __call__(self, function: Callable[..., object], /, **constants: object) -> list[TaskSpec]: ...


class SegmentIndex(NamedTuple):
    """The position of each bucket in the segment files. A segment has one file for each dtype."""

    segment_ids: Array  # int64[n_segments]
    item_offsets: Array  # uint32[n_buckets + 1, n_dtypes, n_segments]

    @classmethod
    def concatenate(cls, indices: Sequence["SegmentIndex"]) -> "SegmentIndex":
        """Combine the indices of different segments."""
        segment_ids = np.concatenate([index.segment_ids for index in indices])
        return cls(segment_ids, np.concatenate([index.item_offsets for index in indices], axis=-1))

    def select_buckets(self, buckets: slice) -> "SegmentIndex":
        """Return the index of a range of buckets, which are renumbered from 0."""
        return SegmentIndex(self.segment_ids, self.item_offsets[buckets.start : buckets.stop + 1])


@dataclass(frozen=True, eq=False)
class ShuffledRows(ABC):
    """The result of a shuffle, from which the tasks that process buckets are created."""

    row_counts: Array  # int64[n_buckets]
    dtypes: Sequence[np.dtype]

    def create_task(
        self, function: Callable[..., object], buckets: slice, *dependencies: TaskSpec, **constants: object
    ) -> TaskSpec:
        """Return a task that calls `function(bucket_iterator, *results_of_dependencies, **constants)`.

        The iterator yields each of `buckets` as a writable `Bucket`. It gathers a bucket only on request and keeps no
        reference to it, so the task needs memory for one bucket at a time.
        """
        task = self._create_gather_task(partial(function, **constants), buckets, dependencies)
        return replace(task, name=function.__name__.strip("_"))

    @abstractmethod
    def _create_gather_task(
        self, process: Callable[..., object], buckets: slice, dependencies: Sequence[TaskSpec]
    ) -> TaskSpec: ...


@dataclass(frozen=True, eq=False)
class _StoredShuffledRows(ShuffledRows):
    directory: Location
    index: SegmentIndex

    def _create_gather_task(
        self, process: Callable[..., object], buckets: slice, dependencies: Sequence[TaskSpec]
    ) -> TaskSpec:
        return create_task(
            _process_stored_buckets,
            *dependencies,
            process=process,
            directory=self.directory,
            index=self.index.select_buckets(buckets),
            dtypes=self.dtypes,
        )


@dataclass(frozen=True, eq=False)
class _ResidentShuffledRows(ShuffledRows):
    segment_tasks: Sequence[TaskSpec]  # the result of each is a list of segments

    def _create_gather_task(
        self, process: Callable[..., object], buckets: slice, dependencies: Sequence[TaskSpec]
    ) -> TaskSpec:
        # Each selection runs on the worker that holds the segments, so that only the selected rows are transferred.
        selections = [create_task(_select_buckets, task, buckets=buckets) for task in self.segment_tasks]
        return create_task(
            _process_resident_buckets,
            *selections,
            *dependencies,
            process=process,
            n_selections=len(selections),
            dtypes=self.dtypes,
        )


@contextmanager
def shuffle_rows(
    config: ShuffleConfig,
    create_scan_tasks: ScanTaskFactory,
    runner: Runner,
    stage_name: str,
    scan_runner: Runner | None = None,
    progress_units: Sequence[int] = (),
) -> Iterator[ShuffledRows]:
    """Sort all rows into buckets, which tasks of `runner` can read until the `with` block ends.

    `scan_runner` runs the scan tasks, and defaults to `runner`. It is a local runner if only this process can read the
    table. `progress_units` has an entry for each scan task, as in `Runner.run_tasks`.
    """
    scan_runner = scan_runner or runner
    if config.location == "disk":
        with runner.open_scratch_directory() as directory:
            tasks = create_scan_tasks(_write_segments, config=config, directory=directory)
            index = SegmentIndex.concatenate(scan_runner.run_tasks(tasks, stage_name, progress_units))
            row_counts = np.diff(index.item_offsets[:, 0].sum(axis=1, dtype=np.int64))
            yield _StoredShuffledRows(row_counts, config.dtypes, directory, index)
        return

    tasks = create_scan_tasks(_build_segments, config=config)
    record_bytes = config.dtypes[0].itemsize
    if config.location == "memory":
        segments = [
            segment for result in scan_runner.run_tasks(tasks, stage_name, progress_units) for segment in result
        ]
        row_counts = _count_bucket_rows(segments, record_bytes)
        yield _ResidentShuffledRows(row_counts, config.dtypes, [create_constant_task(segments)])
        return

    is_scattered = scan_runner.client is None  # this process sorts the rows, and sends the segments to the workers
    if is_scattered:
        tasks = [create_task(_run_local_task, runner=scan_runner, task=task) for task in tasks]
    segment_tasks = [mark_as_shard(task, is_scattered) for task in tasks]
    count_tasks = [create_task(_count_bucket_rows, task, record_bytes=record_bytes) for task in segment_tasks]
    row_counts = np.sum(runner.run_tasks(count_tasks, stage_name, progress_units), axis=0)
    yield _ResidentShuffledRows(row_counts, config.dtypes, segment_tasks)


def group_buckets_by_size(row_counts: Sequence[int], min_groups: int, max_group_rows: int) -> Iterator[slice]:
    """Divide the buckets into consecutive groups, one per task, so that small buckets share a task.

    A group of several buckets has at most `max_group_rows` rows, and at most 1 / `min_groups` of all rows.
    """
    row_limit = min(sum(row_counts) / min_groups, max(*row_counts, _MIN_GROUP_ROWS), max_group_rows)
    group_start = 0
    group_rows = 0
    for bucket_index, row_count in enumerate(row_counts):
        if group_rows and group_rows + row_count > row_limit:
            yield slice(group_start, bucket_index)
            group_start = bucket_index
            group_rows = 0
        group_rows += row_count
    yield slice(group_start, len(row_counts))


# Creating segments. `map` is used because, unlike a loop variable, it frees its input before it requests the next one.


def _build_segments(*scan_arguments: object, config: ShuffleConfig) -> list[SortedRun]:
    """Sort one row range into segments in memory."""
    chunk_groups = _group_chunks(config.sort_rows(*scan_arguments), config.segment_bytes)
    return list(map(_merge_chunks, chunk_groups))


def _write_segments(*scan_arguments: object, config: ShuffleConfig, directory: Location) -> SegmentIndex:
    """Sort one row range into segment files, with only one segment in memory at a time."""
    chunk_groups = _group_chunks(config.sort_rows(*scan_arguments), config.segment_bytes)
    write_segment = partial(_write_segment, directory=directory, dtypes=config.dtypes)
    return SegmentIndex.concatenate(list(map(write_segment, chunk_groups)))


def _group_chunks(chunks: Iterable[SortedChunk], segment_bytes: float) -> Iterator[list[SortedChunk]]:
    """Yield the chunks of each segment."""
    pending_chunks = []
    pending_bytes = 0
    for chunk in chunks:
        pending_chunks.append(chunk)
        pending_bytes += sum(len(content) for run in chunk.runs for content in run.contents)
        del chunk  # otherwise it would stay in memory while the next chunk is sorted
        if pending_bytes >= segment_bytes:
            yield pending_chunks
            pending_chunks = []
            pending_bytes = 0
    if pending_chunks:
        yield pending_chunks


def _list_segment_buffers(chunks: Sequence[SortedChunk], array_index: int) -> list[Array]:
    """Return views whose concatenation is one array of the segment: ordered by bucket, and then by chunk."""
    if len(chunks) == 1:
        return [run.contents[array_index] for run in chunks[0].runs]
    buffers: list[Array] = []
    for parallel_runs in zip(*(chunk.runs for chunk in chunks), strict=True):
        for bucket_buffers in zip(*(run.split_by_bucket(array_index) for run in parallel_runs), strict=True):
            buffers += bucket_buffers
    return buffers


def _compute_segment_offsets(chunks: Sequence[SortedChunk]) -> Array:
    """Return the `byte_offsets` of the segment that `chunks` form."""
    bucket_bytes = sum(np.concatenate([np.diff(run.byte_offsets, axis=0) for run in chunk.runs]) for chunk in chunks)
    return np.insert(np.cumsum(bucket_bytes, axis=0), 0, 0, axis=0)


def _merge_chunks(chunks: Sequence[SortedChunk]) -> SortedRun:
    first_run = chunks[0].runs[0]
    if len(chunks) == 1 and len(chunks[0].runs) == 1:
        return first_run
    n_arrays = len(first_run.contents)
    contents = [np.concatenate(_list_segment_buffers(chunks, array_index)) for array_index in range(n_arrays)]
    return SortedRun(contents, _compute_segment_offsets(chunks))


def _write_segment(chunks: Sequence[SortedChunk], directory: Location, dtypes: Sequence[np.dtype]) -> SegmentIndex:
    """Write the segment that `chunks` form, without a merged copy of them."""
    segment_id = chunks[-1].chunk_id
    for array_index in range(len(dtypes)):
        path = directory / _format_segment_name(segment_id, array_index)
        buffers = _list_segment_buffers(chunks, array_index)
        if len(buffers) == 1:
            write_file(path, buffers[0].data)  # a single request on an object store
            continue
        with open_atomic_write(path) as file:
            for buffer in buffers:
                file.write(buffer.data)
    item_offsets = _compute_segment_offsets(chunks) // [dtype.itemsize for dtype in dtypes]
    return SegmentIndex(np.array([segment_id]), item_offsets.astype(np.uint32)[:, :, None])


def _format_segment_name(segment_id: int, array_index: int) -> str:
    return f"{segment_id}.{array_index}"


def _count_bucket_rows(segments: Sequence[SortedRun], record_bytes: int) -> Array:
    return np.diff(sum(segment.byte_offsets[:, 0] for segment in segments)) // record_bytes


def _run_local_task(runner: Runner, task: TaskSpec) -> object:
    return runner.run_tasks([task])[0]


# Gathering buckets.


def _process_stored_buckets(
    *arguments: object,
    process: Callable[..., Result],
    directory: Location,
    index: SegmentIndex,
    dtypes: Sequence[np.dtype],
) -> Result:
    n_buckets = len(index.item_offsets) - 1
    buckets = (_read_bucket(directory, index, bucket_index, dtypes) for bucket_index in range(n_buckets))
    return process(buckets, *arguments)


def _read_bucket(directory: Location, index: SegmentIndex, bucket_index: int, dtypes: Sequence[np.dtype]) -> Bucket:
    bucket = []
    for array_index, dtype in enumerate(dtypes):
        item_offsets = index.item_offsets[bucket_index : bucket_index + 2, array_index]
        starts, stops = (item_offsets.astype(np.int64) * dtype.itemsize).tolist()
        byte_ranges = [
            (_format_segment_name(segment_id, array_index), start, stop)
            for segment_id, start, stop in zip(index.segment_ids.tolist(), starts, stops, strict=True)
            if start < stop
        ]
        bucket.append(read_byte_ranges(directory, byte_ranges).view(dtype))
    return bucket


def _select_buckets(segments: Sequence[SortedRun], buckets: slice) -> list[_BucketRanges]:
    """Return views of each of `buckets` in `segments`."""
    n_arrays = len(segments[0].contents)
    selection: list[_BucketRanges] = [[[] for _ in range(n_arrays)] for _ in range(buckets.stop - buckets.start)]
    for segment in segments:
        for array_index in range(n_arrays):
            for bucket_ranges, view in zip(selection, segment.split_by_bucket(array_index, buckets), strict=True):
                bucket_ranges[array_index].append(view)
    return selection


def _process_resident_buckets(
    *arguments: list[_BucketRanges], process: Callable[..., Result], n_selections: int, dtypes: Sequence[np.dtype]
) -> Result:
    """The first `n_selections` arguments are results of `_select_buckets`. The others are passed to `process`."""
    ranges_by_bucket = zip(*arguments[:n_selections], strict=True)
    buckets = (_concatenate_bucket(bucket_ranges, dtypes) for bucket_ranges in ranges_by_bucket)
    return process(buckets, *arguments[n_selections:])


def _concatenate_bucket(selections: Sequence[_BucketRanges], dtypes: Sequence[np.dtype]) -> Bucket:
    return [
        np.concatenate([view for bucket_ranges in selections for view in bucket_ranges[array_index]]).view(dtype)
        for array_index, dtype in enumerate(dtypes)
    ]
