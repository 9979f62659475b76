"""Keep a table's rows on threads or workers, for learners that pass over the same rows many times.

A *shard* is a range of consecutive rows in a learner's own layout. A `ShardCache` holds the shards of one thread, and
a `ShardPool` sends each *request* to all caches of the table. The learner supplies only a `ShardHandler`, which builds
shards and computes a request's result from them. The results of all caches add up to the result for the table.

A shard is *resident* if it stays in memory between requests. When the process's `MemoryQuota` is exhausted, further
shards are *spilled*: their arrays go to a temporary file, which is memory-mapped for each request.

A cache holds only derived data. If a worker is lost, Dask creates its caches again on another worker, empty, and they
rebuild their shards from the binned table during the next request.
"""

import tempfile
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import IO, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array
from daskforest.engine.plan import ShardedTreePlan
from daskforest.engine.scan import BlockRange, TableScan
from daskforest.runtime.runner import ParallelCaller, Runner
from daskforest.runtime.tasks import TaskSpec, create_task, mark_as_shard
from daskforest.store.blocks import Block, count_blocks

ShardT = TypeVar("ShardT")
RequestT = TypeVar("RequestT")
ResultT = TypeVar("ResultT")
CacheT = TypeVar("CacheT")

CACHE_LINE_BYTES = 64  # a SIMD vector that crosses a cache line takes twice as long to load


class MemoryQuota(NamedTuple):
    """The limit on resident rows that all caches of one pool share within a process."""

    pool_id: str
    max_resident_rows: int
    spill_directory: Path | None  # None for the system's temporary directory

    @classmethod
    def from_runner(cls, runner: Runner, max_resident_rows: int) -> "MemoryQuota":
        """Create the quota of a new pool. It spills to `work_dir` if that is a local path on every worker."""
        spill_directory = None
        if isinstance(runner.work_dir, Path) and runner.resources.has_shared_scratch:
            spill_directory = runner.work_dir
        return cls(uuid.uuid4().hex, max_resident_rows, spill_directory)


class _SpilledArray(NamedTuple):
    """The position and type of an array in a spill file."""

    start_byte: int
    stop_byte: int
    shape: tuple[int, ...]
    dtype: np.dtype


class _ShardStorage:
    """One cache's reservation of resident rows, and its spill file. Both are released with this object."""

    _instances: ClassVar[weakref.WeakSet["_ShardStorage"]] = weakref.WeakSet()  # in this process
    _reservation_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, quota: MemoryQuota) -> None:
        self._quota = quota
        self._n_reserved_rows = 0
        self._file_bytes = 0

    def try_reserve_rows(self, n_rows: int) -> bool:
        """Reserve `n_rows` of the quota, and return False if they do not fit.

        The quota applies to the whole process, because a worker that takes over the caches of a lost worker does not
        gain memory.
        """
        with self._reservation_lock:
            self._instances.add(self)
            n_pool_rows = sum(storage._n_reserved_rows for storage in self._instances if storage._quota == self._quota)
            if n_pool_rows + n_rows > self._quota.max_resident_rows:
                return False
            self._n_reserved_rows += n_rows
            return True

    @cached_property
    def _file(self) -> IO[bytes]:
        # The file has no name, so the operating system removes it even if the process is killed.
        file = tempfile.TemporaryFile(dir=self._quota.spill_directory)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def write_array(self, array: Array) -> _SpilledArray:
        """Append `array` to the file. A full disk raises OSError here; writing through a mapping would be SIGBUS."""
        start_byte = self._file_bytes + -self._file_bytes % CACHE_LINE_BYTES
        self._file.seek(start_byte)
        self._file.write(array.reshape(-1).view(np.uint8).data)
        self._file.flush()
        self._file_bytes = start_byte + array.nbytes
        return _SpilledArray(start_byte, self._file_bytes, array.shape, array.dtype)

    def map_arrays(self, arrays: Sequence[_SpilledArray]) -> list[Array]:
        """Map consecutively written `arrays`, writable. Only the pages that are accessed get read or written."""
        offset = arrays[0].start_byte
        data = np.asarray(np.memmap(self._file, np.uint8, "r+", offset, arrays[-1].stop_byte - offset))
        return [
            data[array.start_byte - offset : array.stop_byte - offset].view(array.dtype).reshape(array.shape)
            for array in arrays
        ]


class ShardEntry(Generic[ShardT]):
    """The state of one shard in a cache: not built yet, resident or spilled."""

    def __init__(self, rows: range, storage: _ShardStorage) -> None:
        self.rows = rows  # indices in the table
        self.version = 0  # for a handler whose shards change: the number of updates that this one reflects
        self.resident_shard: ShardT | None = None
        self._storage = storage
        self._spilled_arrays: list[_SpilledArray] = []

    @property
    def is_spilled(self) -> bool:
        return bool(self._spilled_arrays)

    def store_arrays(self, arrays: Sequence[Array], n_rows: int) -> Sequence[Array]:
        """Return `arrays` if the quota allows `n_rows` more rows. Otherwise spill them, and return mapped copies."""
        if self._storage.try_reserve_rows(n_rows):
            return arrays
        self._spilled_arrays = [self._storage.write_array(array) for array in arrays]
        return self.map_arrays()

    def map_arrays(self) -> Sequence[Array]:
        """Return the arrays of a spilled shard. Changes to them are kept in the file."""
        return self._storage.map_arrays(self._spilled_arrays)


class BlockSlice(NamedTuple):
    """The rows `[start, stop)` of a block, which belong to one shard."""

    block: Block
    block_first_row: int  # in the table
    start: int
    stop: int

    def to_block(self) -> Block:
        return self.block.slice_rows(self.start, self.stop)


class ShardHandler(ABC, Generic[ShardT, RequestT, ResultT]):
    """A learner's shard type and requests. Each cache has its own handler, which runs on one thread at a time."""

    can_span_blocks: ClassVar[bool]  # if False, every shard is a single BlockSlice

    @abstractmethod
    def build_shard(self, entry: ShardEntry[ShardT], slices: Iterator[BlockSlice]) -> ShardT:
        """Build a new shard on the arrays that one call of `entry.store_arrays` returns."""

    @abstractmethod
    def reload_shard(self, entry: ShardEntry[ShardT], slices: Iterator[BlockSlice]) -> ShardT:
        """Build a spilled shard again from `entry.map_arrays`. The table is read only if `slices` is iterated."""

    def can_handle(self, request: RequestT, entries: Sequence[ShardEntry[ShardT]]) -> bool:
        """Return whether `request` has all the updates that the shards need."""
        return True

    @abstractmethod
    def compute_result(self, request: RequestT, shards: Iterator[tuple[ShardEntry[ShardT], ShardT]]) -> ResultT:
        """Return the sum of the results of all `shards`. A request can be repeated, so this must be idempotent."""

    @abstractmethod
    def make_writable(self, request: RequestT) -> RequestT:
        """Copy read-only arrays. Arrays from the network can be read-only, which is a separate type in Numba."""


class ShardCacheConfig(NamedTuple, Generic[ShardT, RequestT, ResultT]):
    """The settings that all caches of a pool share."""

    create_handler: Callable[[], ShardHandler[ShardT, RequestT, ResultT]]
    quota: MemoryQuota
    max_shard_rows: int
    row_bytes: int


class ShardCache(Generic[ShardT, RequestT, ResultT]):
    """The shards of one thread's row range. They are built during the first request."""

    def __init__(
        self, block_range: BlockRange, config: ShardCacheConfig[ShardT, RequestT, ResultT], rows: range | None = None
    ) -> None:
        """`rows` selects a subrange of the rows of `block_range`. The default is all of them."""
        if rows is None:
            blocks = block_range.block_indices
            stop_row = min(blocks.stop * block_range.block_rows, block_range.context.metadata.n_rows)
            rows = range(blocks.start * block_range.block_rows, stop_row)
        self._block_range = block_range
        self._config = config
        self._rows = rows
        self._handler = config.create_handler()
        self._lock = threading.Lock()
        self._partial_block: tuple[int, Block] | None = None  # a block that the next shard continues, with its index

        sections = [rows] if self._handler.can_span_blocks else _split_range(rows, block_range.block_rows)
        storage = _ShardStorage(config.quota)
        self.entries: list[ShardEntry[ShardT]] = [
            ShardEntry(shard_rows, storage)
            for section in sections
            for shard_rows in _split_range(section, config.max_shard_rows)
        ]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle the cache without its shards, so that a copy on another worker starts empty."""
        return ShardCache, (self._block_range, self._config, self._rows)

    def __sizeof__(self) -> int:
        """Estimate the size of the filled cache. Dask considers it before moving a task to another worker."""
        return min(len(self._rows), self._config.quota.max_resident_rows) * self._config.row_bytes // 2

    def handle_request(self, request: RequestT) -> ResultT | None:
        """Return the result for this cache's rows, or None if the handler cannot handle `request`."""
        with self._lock:
            if not self._handler.can_handle(request, self.entries):
                return None
            return self._handler.compute_result(request, self._iter_shards())

    def handle_remote_request(self, request: RequestT) -> ResultT | None:
        """Handle a request that came from another process."""
        return self.handle_request(self._handler.make_writable(request))

    def _iter_shards(self) -> Iterator[tuple[ShardEntry[ShardT], ShardT]]:
        for entry in self.entries:
            if entry.resident_shard is not None:
                shard = entry.resident_shard
            elif entry.is_spilled:
                shard = self._handler.reload_shard(entry, self._read_slices(entry.rows))
            else:
                shard = self._handler.build_shard(entry, self._read_slices(entry.rows))
                if not entry.is_spilled:
                    entry.resident_shard = shard
            yield entry, shard
        self._partial_block = None

    def _read_slices(self, rows: range) -> Iterator[BlockSlice]:
        """Yield the slices that make up `rows`. A block that consecutive shards share is read once."""
        block_rows = self._block_range.block_rows
        for index in range(rows[0] // block_rows, rows[-1] // block_rows + 1):
            first_row = index * block_rows
            if self._partial_block is not None and self._partial_block[0] == index:
                block = self._partial_block[1]
            else:
                [(_, block)] = self._block_range._replace(block_indices=range(index, index + 1)).read_blocks()
            is_continued = rows.stop < min(first_row + block.n_rows, self._rows.stop)
            self._partial_block = (index, block) if is_continued else None
            yield BlockSlice(block, first_row, max(rows.start - first_row, 0), min(rows.stop - first_row, block.n_rows))


def _split_range(rows: range, max_rows: int) -> list[range]:
    return [rows[start : start + max_rows] for start in range(0, len(rows), max_rows)]


class ShardPool(Generic[ShardT, RequestT, ResultT]):
    """The caches of a whole table: on the workers if `scan.runner` has a client, and otherwise in this process."""

    def __init__(
        self,
        scan: TableScan,
        plan: ShardedTreePlan,
        create_handler: Callable[[], ShardHandler[ShardT, RequestT, ResultT]],
        add_results: Callable[[ResultT, ResultT], ResultT],
        n_local_threads: int,
    ) -> None:
        """`create_handler` must be picklable. `add_results` may overwrite its first argument."""
        self._runner = scan.runner
        self._add_results = add_results
        self._local_caches: list[ShardCache[ShardT, RequestT, ResultT]] = []
        self._remote_caches: list[TaskSpec] = []

        quota = MemoryQuota.from_runner(self._runner, plan.shard_plan.max_resident_rows)
        config = ShardCacheConfig(create_handler, quota, plan.local_rows, plan.shard_plan.row_bytes)
        if self._runner.client is not None:
            n_caches = self._runner.count_live_threads()
            tasks = scan.create_tasks(ShardCache, n_caches, self._runner.broadcast_value(config))
            self._remote_caches = [mark_as_shard(task) for task in tasks]
            return

        table = scan.table
        all_blocks = BlockRange(scan.context, table, range(count_blocks(table)), table.block_rows, scan.is_sparse)
        # Out of core, caches begin at block boundaries, because a block that two of them share is read by both.
        unit_rows = 1 if plan.in_memory else table.block_rows
        n_units = divide_rounding_up(table.n_rows, unit_rows)
        boundaries = {
            min(thread * n_units // n_local_threads * unit_rows, table.n_rows) for thread in range(n_local_threads + 1)
        }
        self._local_caches = [
            ShardCache(all_blocks, config, range(start, stop)) for start, stop in pairwise(sorted(boundaries))
        ]

    @property
    def single_shard(self) -> ShardT | None:
        """The shard, if the whole table is one resident shard in this process."""
        if len(self._local_caches) != 1 or len(self._local_caches[0].entries) != 1:
            return None
        return self._local_caches[0].entries[0].resident_shard

    def broadcast_request(
        self,
        request: RequestT,
        call_all: ParallelCaller,
        complete_request: Callable[[RequestT], RequestT] | None = None,
    ) -> list[ResultT]:
        """Send `request` to every cache, and return partial results that add up to the table's.

        A cache that cannot handle `request`, typically because it is new, gets `complete_request(request)` instead,
        which must hold all updates since the start of training.
        """
        if self._remote_caches:
            return _send_with_retry(self._send_to_workers, self._remote_caches, request, complete_request)
        send = partial(self._send_to_threads, call_all)
        return _send_with_retry(send, self._local_caches, request, complete_request)

    def _send_to_threads(
        self, call_all: ParallelCaller, caches: list[ShardCache[ShardT, RequestT, ResultT]], request: RequestT
    ) -> tuple[list[ResultT], list[ShardCache[ShardT, RequestT, ResultT]]]:
        """Return the results, and the caches that gave none."""
        results = call_all([partial(cache.handle_request, request) for cache in caches])
        stale_caches = [cache for cache, result in zip(caches, results, strict=True) if result is None]
        return [result for result in results if result is not None], stale_caches

    def _send_to_workers(self, caches: list[TaskSpec], request: RequestT) -> tuple[list[ResultT], list[TaskSpec]]:
        """Like `_send_to_threads`, but add the results as they arrive, so that memory does not grow with a cluster."""
        total: ResultT | None = None
        stale_caches = []
        pending_caches = iter(caches)

        def add_result(result: ResultT | None) -> None:
            nonlocal total
            cache = next(pending_caches)
            if result is None:
                stale_caches.append(cache)
            else:
                total = result if total is None else self._add_results(total, result)

        # The cache is each task's only dependency, so the task runs on the worker that holds it.
        tasks = [create_task(ShardCache.handle_remote_request, cache, request=request) for cache in caches]
        self._runner.stream_results(tasks, add_result)
        return [] if total is None else [total], stale_caches


def _send_with_retry(
    send: Callable[[list[CacheT], RequestT], tuple[list[ResultT], list[CacheT]]],
    caches: list[CacheT],
    request: RequestT,
    complete_request: Callable[[RequestT], RequestT] | None,
) -> list[ResultT]:
    results, stale_caches = send(caches, request)
    if stale_caches:
        assert complete_request is not None
        retried_results, stale_caches = send(stale_caches, complete_request(request))
        assert not stale_caches
        results += retried_results
    return results
