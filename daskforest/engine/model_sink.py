"""The two implementations of `ModelSink`: for a model that is returned, and for one that is saved as it is trained."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack

from daskforest.core.dtypes import Array
from daskforest.core.errors import ResourceError
from daskforest.engine.checkpoint import CheckpointSchedule, CheckpointStore
from daskforest.engine.learner import AnyLearner, Trainer, TreeSink
from daskforest.model.artifacts import TrainingArtifacts
from daskforest.model.base import Model
from daskforest.model.collector import TreeCollector
from daskforest.model.metadata import TreeMetadata
from daskforest.model.storage import TreeWriter
from daskforest.model.trees import TreeFragments
from daskforest.runtime.runner import Runner

logger = logging.getLogger(__name__)

_MAX_CHECKPOINT_TIME_FRACTION = 0.02
_WRITER_PREFIX = "tree_writer."  # of the keys in a checkpoint's state that are not the trainer's


def train_without_checkpoint(trainer: Trainer, model_budget_bytes: int, runner: Runner) -> Model:
    """Run `trainer` and return its model. Trees beyond `model_budget_bytes` go to a temporary store."""
    with ExitStack() as exit_stack:
        sink = _MemorySink(model_budget_bytes, runner, exit_stack)
        trainer.train(sink)
        return sink.model


class _MemorySink:
    """Collects the result in `model`. Trees beyond `model_budget_bytes` go to a temporary store."""

    model: Model

    def __init__(self, model_budget_bytes: int, runner: Runner, exit_stack: ExitStack) -> None:
        self._model_budget_bytes = model_budget_bytes
        self._runner = runner
        self._exit_stack = exit_stack

    def put_model(self, model: Model) -> None:
        self.model = model

    def open_tree_sink(self, n_expected_trees: int) -> TreeSink:
        collector = TreeCollector(n_expected_trees, self._model_budget_bytes, self._runner)
        self._collector = self._exit_stack.enter_context(collector)
        return self._collector

    def finish_trees(self, metadata: TreeMetadata, artifacts: TrainingArtifacts) -> None:
        self.model = self._collector.build_model(metadata, artifacts)

    def save_checkpoint_if_due(self) -> None:
        pass


class CheckpointSink:
    """Writes the model to the path of a `CheckpointStore`, and saves the trainer's state there at intervals.

    It is its own `TreeSink`. Trees go directly to the staged write, so a checkpoint adds only the tree offsets and
    the array rows that the `TreeWriter` has buffered.
    """

    def __init__(self, learner: AnyLearner, trainer: Trainer, store: CheckpointStore) -> None:
        self.model: Model | None = None  # set only by `put_model`; streamed trees must be read from the store
        self._learner = learner
        self._trainer = trainer
        self._store = store
        self._writer: TreeWriter | None = None
        self._schedule = CheckpointSchedule(_MAX_CHECKPOINT_TIME_FRACTION)

    def restore_state(self, state: Mapping[str, Array]) -> None:
        """Restore the written trees and the trainer. If `state` is damaged, discard it."""
        writer_state = {
            name.removeprefix(_WRITER_PREFIX): array for name, array in state.items() if name.startswith(_WRITER_PREFIX)
        }
        try:
            if writer_state:
                self._writer = TreeWriter(self._store.open_staged_write())
                self._writer.restore_state(writer_state)
            self._trainer.restore_state(state)
        except ResourceError:  # a storage outage is not damage
            raise
        except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
            logger.warning("The checkpoint's progress is damaged (%s); training starts again", error)
            self._writer = None
            self._store.discard_progress()
        else:
            logger.info("Resuming after %s", self._trainer.format_progress(len(self)))

    def put_model(self, model: Model) -> None:
        staged_write = self._store.open_staged_write()
        try:
            self._learner.write_model(staged_write, model)
            staged_write.commit()
        except BaseException:
            staged_write.discard()
            raise
        self.model = model

    def open_tree_sink(self, n_expected_trees: int) -> TreeSink:
        if self._writer is None:
            self._writer = TreeWriter(self._store.open_staged_write())
        self._writer.n_expected_trees = n_expected_trees
        return self

    def __len__(self) -> int:
        return 0 if self._writer is None else len(self._writer)

    def add_tree(self, fragments: TreeFragments) -> None:
        assert self._writer is not None
        self._writer.add_tree(fragments)
        self.save_checkpoint_if_due()

    def finish_trees(self, metadata: TreeMetadata, artifacts: TrainingArtifacts) -> None:
        assert self._writer is not None
        self._writer.close(metadata, artifacts)
        self._writer.staged_write.commit()

    def save_checkpoint_if_due(self) -> None:
        if not self._schedule.is_due():
            return
        with self._schedule.measure_save():
            writer_state = {} if self._writer is None else self._writer.get_state()
            state = {_WRITER_PREFIX + name: array for name, array in writer_state.items()}
            self._store.save_state(state | self._trainer.get_state())
