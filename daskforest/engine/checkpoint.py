"""The files from which a killed training run resumes. All learners and the search use the same ones.

A *record* beside the model's path names the others, and holds the trainer's state:

- the model's staged write, with the trees that are finished;
- a scratch directory with the binned table and a `ResultCache`.

The table and the progress each have a *key*, a digest of everything that they were computed from. A later attempt
uses them only if its own keys are equal. Checkpoints are not a stable format: the keys include the library version.
"""

import hashlib
import io
import json
import logging
import re
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DamagedStoreError, DaskforestError, DataError, StoreError
from daskforest.core.filesystem import (
    list_directory,
    make_directory,
    open_atomic_write,
    path_exists,
    read_file,
    remove_path,
)
from daskforest.core.json_values import to_json_value
from daskforest.core.paths import Location, LocationLike, format_location, resolve_location
from daskforest.core.version import VERSION
from daskforest.runtime.runner import SCRATCH_NAME_PATTERN, Runner, generate_scratch_name
from daskforest.store.binned import BinnedStore
from daskforest.store.blocks import BinnedTable, count_blocks
from daskforest.store.container import StagedWrite, check_replaceable, compute_json_digest, read_generation
from daskforest.store.schema_codec import encode_schema

logger = logging.getLogger(__name__)

CHECKPOINT_SUFFIX = ".daskforest-checkpoint"
MIN_CHECKPOINT_SECONDS = 1.0  # less work than this is not worth saving

_TABLE_NAME = "binned.zarr"
_RESULTS_NAME = "results"
_NAME_LENGTH = 32  # hexadecimal digits of a key that name a directory


def is_worth_saving(start_time: float) -> bool:
    """Return whether work that began at `start_time`, by `time.monotonic`, would be slow to repeat."""
    return time.monotonic() - start_time >= MIN_CHECKPOINT_SECONDS


class CheckpointSchedule:
    """Spaces checkpoints so that saving takes at most `max_time_fraction` of the run."""

    def __init__(self, max_time_fraction: float) -> None:
        self._max_time_fraction = max_time_fraction
        self._due_time = time.monotonic() + MIN_CHECKPOINT_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_time

    @contextmanager
    def measure_save(self) -> Iterator[None]:
        """Time the save in the block, and schedule the next one."""
        start_time = time.monotonic()
        yield
        save_seconds = time.monotonic() - start_time
        self._due_time = start_time + max(MIN_CHECKPOINT_SECONDS, save_seconds / self._max_time_fraction)


@dataclass(frozen=True)
class ResultCache:
    """A directory for intermediate results that do not depend on each other, such as experts or candidates' trees."""

    directory: Location
    save_record: Callable[[], None]

    def select(self, key: str) -> "ResultCache":
        """Return the cache of the results that were computed from the digest `key`."""
        return replace(self, directory=self.get_path(key))

    def get_path(self, key: str) -> Location:
        return self.directory / key[:_NAME_LENGTH]

    def list_paths(self) -> list[Location]:
        """List the results, without the hidden directories of unfinished writes."""
        return [path for path in list_directory(self.directory) if not path.name.startswith(".")]

    def prepare_path(self, key: str) -> Location:
        """Return the path to write a result to."""
        self.save_record()  # it holds the seed that the result depends on
        make_directory(self.directory, parents=True)
        return self.get_path(key)


@dataclass
class _CheckpointRecord:
    scratch_directory: str = ""
    table_key: str | None = None
    progress_key: str | None = None
    generation: str | None = None  # of the staged write
    seed: int | None = None

    # The JSON keys are the same in every release, so that any release can remove the files of an earlier one.

    def to_json(self) -> str:
        values = {
            "folder": self.scratch_directory,
            "table_key": self.table_key,
            "trees_key": self.progress_key,
            "generation": self.generation,
            "seed": self.seed,
        }
        return json.dumps(values)

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        return cls(
            scratch_directory=values["folder"],
            table_key=values["table_key"],
            progress_key=values["trees_key"],
            generation=values["generation"],
            seed=values["seed"],
        )


class CheckpointStore:
    """The checkpoint of the model at `model_path`. Leaving the context removes it, unless it is of use to a retry."""

    def __init__(self, model_path: LocationLike, runner: Runner) -> None:
        check_replaceable(model_path, "model")
        self.model_path = resolve_location(model_path)
        self.is_model_saved = False
        self._record_path = self.model_path.parent / (self.model_path.name + CHECKPOINT_SUFFIX)
        self._record, self._state = self._read_record()
        scratch_name = self._record.scratch_directory.rpartition("/")[2]
        if self._record.scratch_directory != format_location(runner.scratch_root / scratch_name):
            self._remove_previous_scratch_directory()
            self._record.table_key = None
            scratch_name = generate_scratch_name()
        self._directory = runner.scratch_root / scratch_name
        self.table_path = self._directory / _TABLE_NAME
        self.result_cache = ResultCache(self._directory / _RESULTS_NAME, self._save_record)
        self._record.scratch_directory = format_location(self._directory)
        self._save_record()  # before any other file, so that whatever a kill leaves behind can be found
        try:
            for entry in list_directory(self._directory):
                if entry.name not in (_TABLE_NAME, _RESULTS_NAME):
                    remove_path(entry)
            # Temporary files of this runner go beneath the checkpoint's directory, where the next attempt removes them.
            self.runner = replace(runner, work_dir=runner.create_scratch_directory(scratch_name))
        except BaseException as error:
            self._close(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(error)

    def _close(self, error: BaseException | None) -> None:
        if isinstance(error, DamagedStoreError) and error.path == format_location(self.table_path):
            self.set_table_key(None)  # otherwise every retry would read the same damaged table
        # A DataError after the model was saved, from out-of-bag scoring, would recur in a retry.
        is_finished = self.is_model_saved and (error is None or isinstance(error, DataError))
        if is_finished or not self._has_reusable_work():
            self.discard_progress()
            remove_path(self._directory)
            remove_path(self._record_path)
        else:
            logger.info("The same job will resume from %s", self._record_path)

    def _has_reusable_work(self) -> bool:
        if self._record.table_key or self._state or self.is_model_saved:
            return True
        with suppress(DaskforestError):  # a storage outage must not hide the error that ended the run
            return path_exists(self.result_cache.directory)
        return True

    def _read_record(self) -> tuple[_CheckpointRecord, dict[str, Array]]:
        try:
            with np.load(io.BytesIO(read_file(self._record_path)), allow_pickle=False) as arrays:
                state = dict(arrays)
            return _CheckpointRecord.from_json(state.pop("record").item()), state
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            logger.warning("The checkpoint %s is damaged; training starts again", self._record_path)
        return _CheckpointRecord(), {}

    def _save_record(self) -> None:
        with open_atomic_write(self._record_path) as file:
            np.savez(file, allow_pickle=False, record=self._record.to_json(), **self._state)

    def _remove_previous_scratch_directory(self) -> None:
        if re.fullmatch(f".*/{SCRATCH_NAME_PATTERN}", self._record.scratch_directory):
            with suppress(DaskforestError):
                remove_path(resolve_location(self._record.scratch_directory))

    def choose_seed(self, drawn_seed: int) -> int:
        """Return the seed that an earlier attempt drew, or else `drawn_seed`."""
        if self._record.seed is None:
            self._record.seed = drawn_seed  # it is saved with the first work that depends on it
        return self._record.seed

    def open_table(self, table_key: str) -> BinnedStore | None:
        """Return the table that an earlier attempt binned from the same input, if every worker can read it."""
        if table_key != self._record.table_key or self.runner.describe_inaccessible_path(self._directory):
            return None
        with suppress(StoreError):
            return BinnedStore(self.table_path)
        return None

    def set_table_key(self, table_key: str | None) -> None:
        """Record the input that the store at `table_path` was binned from, or with None that it is unusable."""
        self._record.table_key = table_key
        self._save_record()

    def has_committed_model(self, progress_key: str | None) -> bool:
        """Return whether an earlier attempt saved this model, and was killed before it could remove the checkpoint."""
        if progress_key is None or progress_key != self._record.progress_key or self._record.generation is None:
            return False
        return read_generation(self.model_path) == self._record.generation

    def load_state(self, progress_key: str | None) -> dict[str, Array]:
        """Return the state that was saved under `progress_key`, and discard any other. None matches no state."""
        if progress_key is None or progress_key != self._record.progress_key:
            if self._state:
                logger.info("The data or the parameters differ from the checkpoint's; training starts again")
            self.discard_progress()
        elif not self._state:
            self.discard_progress()
        self._record.progress_key = progress_key
        return self._state

    def save_state(self, state: dict[str, Array]) -> None:
        self._state = state
        self._save_record()

    def open_staged_write(self) -> StagedWrite:
        """Return the staged write of the model: the earlier attempt's, or a new one after `discard_progress`."""
        staged_write = StagedWrite(self.model_path, "model", self._record.generation)
        if self._record.generation is None:
            self._record.generation = staged_write.generation
            self._save_record()
        staged_write.begin()
        return staged_write

    def discard_progress(self) -> None:
        """Remove the state and the staged write. A model that was committed stays."""
        if self._record.generation:
            with suppress(ValueError):  # a damaged record may name no valid generation
                StagedWrite(self.model_path, "model", self._record.generation).discard()
        self._record.generation = None
        self._state = {}


def compute_table_digest(table: BinnedTable, input_digest: str | None) -> str:
    """Return a digest of a table's schema and rows. Without `input_digest` to stand for the rows, all are read."""
    schema_values, schema_arrays = encode_schema(table.schema)
    array_digests = [hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in schema_arrays.values()]
    rows_digest = input_digest or _digest_rows(table)
    return compute_json_digest([VERSION, rows_digest, to_json_value(schema_values), array_digests])


def _digest_rows(table: BinnedTable) -> list[str]:
    """Return one digest for each array of a block, accumulated over the blocks so that their size does not matter."""
    digests: dict[int, hashlib._Hash] = {}
    for block_index in range(count_blocks(table)):
        X_binned, *arrays = table.read_block(block_index)
        if table.n_entries is None:
            arrays.append(X_binned)
        else:
            arrays += [X_binned.data, np.diff(X_binned.indptr).astype(np.int64), X_binned.indices.astype(np.int64)]
        for array_index, array in enumerate(arrays):
            digests.setdefault(array_index, hashlib.sha256()).update(np.ascontiguousarray(array).data)
    return [digest.hexdigest() for digest in digests.values()]
