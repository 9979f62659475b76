"""Base classes for learners whose model is a `TreeEnsemble`.

They implement what forests, boosting and evolution have in common: the table's shape, the feature transform, warm
starts, the training artifacts and the model format. A subclass supplies a planner and `TreeTrainer.grow_trees`.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from daskforest.core.filesystem import get_free_disk_bytes
from daskforest.core.params import TASK_CRITERIA, BinningParams, TaskType, is_one_of
from daskforest.engine.context import TreeContext
from daskforest.engine.feature_transform import FeatureTransform, FeatureTransformFactory
from daskforest.engine.learner import Learner, ModelSink, Trainer, TrainingContext, TreeSink
from daskforest.engine.overlap import hash_training_rows
from daskforest.engine.plan import TreePlan
from daskforest.engine.rotations import compute_rotated_shape
from daskforest.ingestion.binning import ProfiledSource
from daskforest.ingestion.distributed_table import DistributedTable, TablePartition
from daskforest.ingestion.table_shape import TableShape
from daskforest.ingestion.warm_start import translate_ensemble
from daskforest.model.artifacts import EMPTY_ARTIFACTS, TrainingArtifacts
from daskforest.model.metadata import TreeMetadata
from daskforest.model.oblique_splits import ObliqueSplits
from daskforest.model.storage import open_tree_ensemble, write_tree_ensemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.tree_params import TreeParams
from daskforest.runtime.resources import Resources
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec, create_task
from daskforest.store.blocks import BinnedTable, Block, InMemoryTable, concatenate_blocks, read_all_blocks
from daskforest.store.container import ContainerReader, StagedWrite
from daskforest.store.manifest import ManifestSection

TreeParamsT = TypeVar("TreeParamsT", bound=TreeParams)
BlockConverter = Callable[[TreeContext, Block], object]

_REGRESSION_OBJECTIVES = ("squared_error", "friedman_mse", "absolute_error")


class TreeTrainer(Trainer):
    """Grows trees on a binned table and streams them to the sink."""

    def __init__(
        self,
        context: TrainingContext[Any],
        plan: TreePlan,
        feature_transform: FeatureTransform,
        tree_context: TreeContext,
    ) -> None:
        """The trees of `context.warm_start_model` become the first trees. They must use `feature_transform`'s bins."""
        assert context.warm_start_model is None or isinstance(context.warm_start_model, TreeEnsemble)
        self.table = context.table
        self.runner = context.runner
        self.warm_start_model = context.warm_start_model
        self.is_warm_start_on_same_rows = False  # the search sets it when it reuses the trees of its best candidate
        self.plan = plan
        self.feature_transform = feature_transform
        self.tree_context = tree_context
        self.oblique_splits: ObliqueSplits | None = None  # set by `grow_trees` if it creates any
        self.save_checkpoint_if_due: Callable[[], None] = lambda: None  # for progress within one tree
        self._binning = context.binning
        self._history = context.history

    @cached_property
    def metadata(self) -> TreeMetadata:
        return self.feature_transform.build_model_metadata(self.tree_context.metadata)

    @abstractmethod
    def grow_trees(self, sink: TreeSink) -> None:
        """Add the trees that `sink` does not have yet."""

    @abstractmethod
    def build_artifacts(self, history: dict[str, Any]) -> TrainingArtifacts:
        """Return the artifacts other than the row hashes, adding any learner-specific keys to `history`."""

    def train(self, sink: ModelSink) -> None:
        self.save_checkpoint_if_due = sink.save_checkpoint_if_due
        self.grow_trees(sink.open_tree_sink(self.metadata.params.n_estimators * self.metadata.trees_per_round))
        artifacts = EMPTY_ARTIFACTS
        if self._history is not None:
            scan_context = self.tree_context.with_bin_transform(self.feature_transform.coarsener)
            row_hashes = hash_training_rows(self.table, scan_context, self.metadata.schema, self.runner)
            history = self._history.finalize_history(self.plan, self.runner)
            artifacts = self.build_artifacts(history)._replace(row_hashes=row_hashes)
        sink.finish_trees(replace(self.metadata, oblique_splits=self.oblique_splits, binning=self._binning), artifacts)

    def format_progress(self, n_trees: int) -> str:
        return f"{n_trees} finished tree(s)"

    def load_full_table(self, convert: BlockConverter, tree_context: TreeContext, context_task: TaskSpec) -> TaskSpec:
        """Return a dependency that holds `convert` of the whole table. `context_task` is `tree_context` on workers."""
        runner, table = self.runner, self.table
        if isinstance(table, InMemoryTable):
            return runner.scatter_result(_convert_block, context=tree_context, block=table.full_block, convert=convert)
        if isinstance(table, DistributedTable):
            partitions = (partition for partition, _ in table.partitions)
            return runner.persist_task(create_task(_join_rows, context_task, *partitions, convert=convert))
        return runner.persist_task(
            create_task(_load_rows, context_task, runner.broadcast_value(table), convert=convert)
        )


def _convert_block(context: TreeContext, block: Block, convert: BlockConverter) -> object:
    return convert(context, block)


def _load_rows(context: TreeContext, table: BinnedTable, convert: BlockConverter) -> object:
    return convert(context, read_all_blocks(table))


def _join_rows(context: TreeContext, *partitions: TablePartition, convert: BlockConverter) -> object:
    return convert(context, concatenate_blocks([block for partition in partitions for block in partition.blocks]))


class TreeLearner(Learner[TreeParamsT, TreePlan, TreeEnsemble]):
    """A learner that is defined by its parameter defaults, `plan_for_shape` and `trainer_type`."""

    trainer_type: type[TreeTrainer]
    parameter_defaults: Mapping[str, Any]  # those that differ from a random forest's

    @abstractmethod
    def plan_for_shape(
        self,
        shape: TableShape,
        params: TreeParamsT,
        resources: Resources,
        free_disk_bytes: float,
        keeps_model_in_memory: bool,
    ) -> TreePlan:
        """Return the plan as a pure function of the arguments."""

    def get_default_grid(self, task: TaskType, n_columns: int) -> dict[str, list[Any]]:
        """Return the values that a search tries by default. They include the learner's own defaults."""
        return {}

    def create_params(self, task: TaskType, values: Mapping[str, Any]) -> TreeParamsT:
        self.check_parameter_names(values)
        defaults: dict[str, Any] = {
            "criterion": TASK_CRITERIA[task][0],
            "max_features": "sqrt" if task == "classification" else 1.0,
        }
        return self.params_type(
            task, learner=self.name, **{**defaults, **self.parameter_defaults, **self.to_fields(task, values)}
        )

    def to_fields(self, task: TaskType, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Convert the user's parameter values to fields of `params_type`."""
        return values

    def infer_task(self, values: Mapping[str, Any]) -> TaskType:
        is_regression = any(is_one_of(values.get(name), _REGRESSION_OBJECTIVES) for name in ("criterion", "loss"))
        return "regression" if is_regression else "classification"

    def compute_shape(
        self, data: ProfiledSource | BinnedTable, params: TreeParamsT, max_bins: int | None, runner: Runner
    ) -> TableShape:
        """Return the shape of the table as the trees will read it, after any rotation or coarser binning."""
        schema = data.schema
        shape = TableShape.from_schema(schema, data.n_rows, data.n_entries, params)
        n_bins = max_bins or schema.max_bins
        if params.has_rotations:
            n_threads = runner.resources.n_threads
            shape = compute_rotated_shape(shape, schema, params.effective_n_rotations, n_bins, n_threads)
        elif n_bins < schema.max_bins:
            shape = shape._replace(source_row_bytes=shape.row_bytes)
        if not isinstance(data, ProfiledSource):
            return shape._replace(block_rows=data.block_rows)
        return shape._replace(
            reading_bytes=data.read_plan.memory_bytes,
            parsing_bytes=data.source.table.parsing_bytes,
            is_binned_locally=data.runner.client is None,
        )

    def create_plan(
        self,
        data: ProfiledSource | BinnedTable,
        params: TreeParamsT,
        binning: BinningParams,
        runner: Runner,
        keeps_model_in_memory: bool,
    ) -> TreePlan:
        shape = self.compute_shape(data, params, binning.max_bins, runner)
        free_disk_bytes = get_free_disk_bytes(runner.scratch_root)
        return self.plan_for_shape(shape, params, runner.resources, free_disk_bytes, keeps_model_in_memory)

    def create_trainer(self, context: TrainingContext[TreeParamsT], plan: TreePlan) -> TreeTrainer:
        table, params, earlier_model = context.table, context.params, context.warm_start_model
        max_bins = context.binning.max_bins if earlier_model is None else earlier_model.metadata.schema.max_bins
        factory = FeatureTransformFactory(table, params, context.runner)
        transform = factory.create_transform(max_bins, context.seed, params.effective_n_rotations)
        earlier_metadata = None
        if earlier_model is not None:
            assert isinstance(earlier_model, TreeEnsemble)
            translated_model = translate_ensemble(earlier_model, transform.schema)
            earlier_metadata = translated_model.metadata
            context = replace(context, warm_start_model=translated_model)
        tree_context = TreeContext(transform.tree_schema, table.n_rows, params, context.seed, earlier_metadata)
        return self.trainer_type(context, plan, transform, tree_context)

    def write_model(self, staged_write: StagedWrite, model: TreeEnsemble) -> None:
        write_tree_ensemble(staged_write, model)

    def read_model(
        self, reader: ContainerReader, resources: Resources | None, trusted: Sequence[str] | None
    ) -> TreeEnsemble:
        """The trees stay in the store; `model.storage.load_if_fits` loads them."""
        with reader.translate_read_errors("its manifest"):
            section = ManifestSection(reader.manifest).get_section("growth")
            params = self.params_type.from_manifest(section)
            section.reject_unknown_keys()
        return open_tree_ensemble(reader, params, resources)

    def describe_model(self, model: TreeEnsemble) -> dict[str, Any]:
        fields = {
            "trees": len(model),
            "leaves": model.n_leaves,
            "depth": model.max_depth,
            "parameters": {"learner": self.name} | model.metadata.params.parameters,
        }
        if model.metadata.rotations is not None:
            fields["rotations"] = len(model.metadata.rotations)
            fields["rotated_columns"] = len(model.metadata.rotations.features)
        return fields
