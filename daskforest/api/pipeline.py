"""The steps of a training run: open the data, plan, bin and train, with or without a checkpoint."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from daskforest.core.errors import DataError
from daskforest.core.filesystem import get_free_disk_bytes, remove_path
from daskforest.core.json_values import to_json_value
from daskforest.core.params import BinningParams, LearnerParams, TaskType
from daskforest.core.paths import LocationLike
from daskforest.engine.checkpoint import CheckpointStore, ResultCache, compute_table_digest, is_worth_saving
from daskforest.engine.history import TrainingHistory
from daskforest.engine.learner import AnyLearner, Trainer, TrainingContext
from daskforest.engine.model_sink import CheckpointSink, train_without_checkpoint
from daskforest.engine.plan import Plan
from daskforest.ingestion.binning import ProfiledSource, write_table_to_store
from daskforest.ingestion.block_size import is_block_size_within_budget
from daskforest.ingestion.table_shape import TableShape
from daskforest.ingestion.training_data import TrainingData, compute_input_digest, open_training_data
from daskforest.metrics.labels import find_positive_index
from daskforest.model.base import Model
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs
from daskforest.runtime.gpu import reject_unsupported_on_gpu
from daskforest.runtime.runner import Runner
from daskforest.store.binned import BinnedStore, RawValueStore
from daskforest.store.blocks import BinnedTable, InMemoryTable
from daskforest.store.container import ContainerReader, compute_json_digest

logger = logging.getLogger(__name__)

_MIN_FREE_DISK_PER_TABLE_BYTE = 4  # an in-memory table is checkpointed only with this much free disk space


@contextmanager
def open_pipeline(runner: Runner, save_to: LocationLike | None = None) -> Iterator["TrainingPipeline"]:
    """Yield a pipeline. With `save_to`, it saves the model there, and resumes an attempt that was killed."""
    if save_to is None:
        yield TrainingPipeline(runner, None)
        return
    with CheckpointStore(save_to, runner) as checkpoint:
        yield TrainingPipeline(checkpoint.runner, checkpoint)


def check_training_data(
    learner: AnyLearner, data: ProfiledSource | BinnedTable, params: LearnerParams, runner: Runner
) -> None:
    """Raise if `learner` cannot train on `data` with `params` on the runner's device."""
    reject_unsupported_on_gpu(runner.resources.gpu_bytes and not learner.capabilities.cuda, learner.plural_name)
    if data.n_entries is not None and not learner.capabilities.sparse:
        raise DataError(f"{learner.plural_name} do not support sparse tables; make the table dense, or use a forest")
    data.schema.target.check_task(params.task)
    find_positive_index(data.schema.target, params.is_regression, params.positive_class)


class TrainingPipeline:
    """`train_model` calls each step once, in order. The search calls them too, to train many models on one table."""

    def __init__(self, runner: Runner, checkpoint: CheckpointStore | None) -> None:
        self.runner = runner
        self.history = TrainingHistory()
        self._checkpoint = checkpoint
        self._input_digest: str | None = None  # None unless there is a checkpoint and the input is files
        self._start_time = time.monotonic()

    @property
    def keeps_model_in_memory(self) -> bool:
        return self._checkpoint is None

    def choose_seed(self, drawn_seed: int) -> int:
        """Return the seed for a run whose user gave none. A resumed run keeps the seed of its first attempt."""
        return drawn_seed if self._checkpoint is None else self._checkpoint.choose_seed(drawn_seed)

    @contextmanager
    def open_data(
        self,
        inputs: Inputs,
        request: ColumnRequest,
        binning: BinningParams,
        task: TaskType | None,
        needs_raw_values: bool = False,
    ) -> Iterator[TrainingData]:
        """Yield the profiled input, or the table that an earlier attempt binned from the same files."""
        if self._checkpoint is not None:
            self._input_digest = compute_input_digest(inputs, request, binning, task)
            if self._input_digest and needs_raw_values:
                self._input_digest += "+raw"  # a table that was binned without raw values must not match
            store = self._checkpoint.open_table(self._input_digest) if self._input_digest else None
            if store is not None and self._are_blocks_within_budget(store):
                logger.info("Resuming with the table that was already binned")
                yield store
                return
        with open_training_data(inputs, request, binning, task, self.runner) as data:
            yield data

    def _are_blocks_within_budget(self, store: BinnedStore) -> bool:
        shape = TableShape.from_schema(store.schema, store.n_rows, store.n_entries, None)
        return is_block_size_within_budget(shape, min(store.block_rows, store.n_rows), self.runner.resources)

    def create_plan(
        self,
        learner: AnyLearner,
        data: TrainingData,
        params: LearnerParams,
        binning: BinningParams,
        keeps_model_in_memory: bool,
    ) -> Plan:
        check_training_data(learner, data, params, self.runner)
        plan: Plan = learner.create_plan(data, params, binning, self.runner, keeps_model_in_memory)
        return plan

    @contextmanager
    def open_binned_table(self, data: TrainingData, plan: Plan) -> Iterator[BinnedTable]:
        """Bin `data` into `plan.storage_location`, unless it is a store. A scratch store lasts until the block ends."""
        self.history.end_phase("reading")
        with self._bin_table(data, plan) as table:
            self.history.end_phase("binning")
            yield RawValueStore(table) if plan.keeps_raw and isinstance(table, BinnedStore) else table

    @contextmanager
    def _bin_table(self, data: TrainingData, plan: Plan) -> Iterator[BinnedTable]:
        if isinstance(data, BinnedStore):
            self.runner.require_accessible_paths(data.path)
            yield data
            return
        checkpoint = self._checkpoint
        if checkpoint is not None:
            checkpoint.set_table_key(None)
            remove_path(checkpoint.table_path)
        if plan.storage_location == "memory":
            table = data.to_memory(plan.keeps_raw)
            self._checkpoint_in_memory_table(table, plan)
            yield table
        elif plan.storage_location == "workers":
            yield data.to_workers(plan.block_rows, plan.n_partitions, self.runner, plan.keeps_raw)
        elif checkpoint is not None and self._input_digest:
            store = data.to_store(checkpoint.table_path, plan.block_rows, plan.keeps_raw, durable=False)
            checkpoint.set_table_key(self._input_digest)
            yield store
        else:
            with self.runner.open_scratch_directory() as directory:
                yield data.to_store(directory / "binned.zarr", plan.block_rows, plan.keeps_raw, durable=False)

    def _checkpoint_in_memory_table(self, table: InMemoryTable, plan: Plan) -> None:
        if self._checkpoint is None or not self._input_digest or not is_worth_saving(self._start_time):
            return
        if get_free_disk_bytes(self._checkpoint.table_path) > _MIN_FREE_DISK_PER_TABLE_BYTE * plan.table_bytes:
            write_table_to_store(table, self._checkpoint.table_path, plan.block_rows)
            self._checkpoint.set_table_key(self._input_digest)

    def get_result_cache(self, table: BinnedTable | None = None) -> ResultCache | None:
        """Return the checkpoint's cache, or with `table` the part of it for results computed from those rows."""
        if self._checkpoint is None:
            return None
        if table is None:
            return self._checkpoint.result_cache
        return self._checkpoint.result_cache.select(compute_table_digest(table, self._input_digest))

    def run_trainer(self, learner: AnyLearner, trainer: Trainer, context: TrainingContext[Any], plan: Plan) -> Model:
        """Train and return the model. With a checkpoint, save it too; its trees then stay in that store."""
        checkpoint = self._checkpoint
        if checkpoint is None:
            return train_without_checkpoint(trainer, plan.model_budget_bytes, self.runner)
        progress_key = None if plan.storage_location is None else self._compute_progress_key(context)
        model = None
        if checkpoint.has_committed_model(progress_key):
            logger.info("Resuming with the model that was already saved")
        else:
            sink = CheckpointSink(learner, trainer, checkpoint)
            if state := checkpoint.load_state(progress_key):
                sink.restore_state(state)
                self.history.n_resumed_trees = len(sink)
            trainer.train(sink)
            model = sink.model
        checkpoint.is_model_saved = True
        if model is None:
            model = learner.read_model(ContainerReader(checkpoint.model_path, "model"), None, ())
        return model

    def _compute_progress_key(self, context: TrainingContext[Any]) -> str:
        """Return a digest of everything that the model depends on."""
        earlier_model = context.warm_start_model
        inputs = [
            compute_table_digest(context.table, self._input_digest),
            context.params.to_manifest(),
            context.seed,
            context.binning.max_bins,
            None if earlier_model is None else earlier_model.fingerprint(),
        ]
        return compute_json_digest(to_json_value(inputs))
