"""The interfaces between a learning algorithm and the rest of the library.

`api.training` calls a `Learner` in this order: `create_params`, `create_plan`, `create_trainer`. It then runs the
`Trainer`, which passes its result to a `ModelSink`. docs/contributing.md shows how to add a learner.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.core.params import BinningParams, LearnerParams, TaskType
from daskforest.engine.checkpoint import ResultCache
from daskforest.engine.history import TrainingHistory
from daskforest.engine.plan import Plan
from daskforest.ingestion.binning import ProfiledSource
from daskforest.model.artifacts import TrainingArtifacts
from daskforest.model.base import Model
from daskforest.model.metadata import TreeMetadata
from daskforest.model.trees import TreeFragments
from daskforest.runtime.resources import Resources
from daskforest.runtime.runner import Runner
from daskforest.store.blocks import BinnedTable
from daskforest.store.container import ContainerReader, StagedWrite

ParamsT = TypeVar("ParamsT", bound=LearnerParams)
PlanT = TypeVar("PlanT", bound=Plan)
ModelT = TypeVar("ModelT", bound=Model)


@dataclass(frozen=True)
class Capabilities:
    """The optional features that a learner supports. Code outside `learners/` tests these, and never a name."""

    cuda: bool = False  # training with device="cuda"
    sparse: bool = False  # sparse tables
    out_of_bag: bool = False  # out-of-bag scores; the trainer must be a `TreeTrainer`
    warm_start: bool = False  # adding to an earlier model
    search: bool = False  # the parameter search; the learner must be a `TreeLearner`
    explain: bool = False  # explanations, quantiles and reports; the model must be a `TreeEnsemble`
    export: bool = False  # ONNX, Treelite and PMML; the model must be a `TreeEnsemble`
    rules: bool = False  # the model is one tree that is small enough to print as rules


@dataclass(frozen=True)
class TrainingContext(Generic[ParamsT]):
    """The inputs of one training run."""

    # The binned table. If the plan's `storage_location` is None, it can also be a source that is not yet binned.
    data: ProfiledSource | BinnedTable
    params: ParamsT
    seed: int
    runner: Runner
    binning: BinningParams = field(default_factory=BinningParams)
    warm_start_model: Model | None = None
    history: TrainingHistory | None = None  # None if the model should not record how it was trained
    result_cache: ResultCache | None = None  # None unless the run is checkpointed

    @property
    def table(self) -> BinnedTable:
        assert not isinstance(self.data, ProfiledSource), "the plan has no storage_location"
        return self.data


class TreeSink(Protocol):
    """Receives trees in order, so that an ensemble never has to fit in memory."""

    def __len__(self) -> int:
        """Return the number of trees received, including those restored from a checkpoint."""

    def add_tree(self, fragments: TreeFragments, /) -> None: ...


class ModelSink(Protocol):
    """Receives a trainer's result: either a complete model, or trees followed by `finish_trees`."""

    def put_model(self, model: Model) -> None: ...

    def open_tree_sink(self, n_expected_trees: int) -> TreeSink: ...

    def finish_trees(self, metadata: TreeMetadata, artifacts: TrainingArtifacts) -> None: ...

    def save_checkpoint_if_due(self) -> None:
        """Call this wherever `Trainer.get_state` is valid. It returns immediately if no checkpoint is due."""


class Trainer(ABC):
    """Runs one training job. A trainer that can resume overrides `get_state` and `restore_state`."""

    @abstractmethod
    def train(self, sink: ModelSink) -> None:
        """Train from the start, or from the restored state, and pass the result to `sink`."""

    def get_state(self) -> dict[str, Array]:
        """Return the progress so far, except for trees that the sink has received."""
        return {}

    def restore_state(self, state: Mapping[str, Array]) -> None:  # noqa: B027
        """Continue from a result of `get_state`, which came from the same rows, parameters and seed.

        For a damaged `state`, raise ValueError or LookupError and change nothing. Training then starts again.
        """

    def format_progress(self, n_trees: int) -> str:
        """Describe the restored progress for the log, given the number of restored trees."""
        return "the last checkpoint"


class Learner(ABC, Generic[ParamsT, PlanT, ModelT]):
    """A learning algorithm: one entry in the registry. It holds no state of any run."""

    name: str  # the value of --learner
    title: str  # for headings, such as "Random forest"
    plural_name: str  # for messages, such as "random forests"
    params_type: type[ParamsT]
    capabilities = Capabilities()

    def create_params(self, task: TaskType, values: Mapping[str, Any]) -> ParamsT:
        """Validate the `values` that the user set, and fill in the defaults. Raise ParameterError if one is invalid."""
        self.check_parameter_names(values)
        return self.params_type(task, learner=self.name, **values)

    @abstractmethod
    def create_plan(
        self,
        data: ProfiledSource | BinnedTable,
        params: ParamsT,
        binning: BinningParams,
        runner: Runner,
        keeps_model_in_memory: bool,
    ) -> PlanT:
        """Plan the run from the schema and size of `data`, without reading rows.

        Raise ResourceError, with a limit that would work, if the run cannot fit `runner.resources`.
        """

    @abstractmethod
    def create_trainer(self, context: TrainingContext[ParamsT], plan: PlanT) -> Trainer: ...

    @abstractmethod
    def write_model(self, staged_write: StagedWrite, model: ModelT) -> None:
        """Call `model.storage.write_metadata`, and write the model's own arrays."""

    @abstractmethod
    def read_model(self, reader: ContainerReader, resources: Resources | None, trusted: Sequence[str] | None) -> ModelT:
        """Read and validate what `write_model` wrote, without running any code from it.

        Raise ResourceError if the model cannot be used within `resources`. `trusted` names third-party types that
        may be deserialized. If it is None, none is deserialized, and the model only has to describe itself.
        """

    def describe_model(self, model: ModelT) -> dict[str, Any]:
        """Return the learner-specific fields of `daskforest info`, as JSON values."""
        return {"learner": self.name, "parameters": model.metadata.params.parameters}

    # The remaining methods are called before any data is read, so they take unvalidated values.

    def get_setting_names(self) -> tuple[str, ...]:
        """Return the names that --set accepts."""
        return self.params_type.get_parameter_names()

    def convert_options(
        self, settings: Mapping[str, Any], n_trees: int | None, max_depth: int | None
    ) -> dict[str, Any]:
        """Combine the values of --set, --trees and --max-depth into `values` for `create_params`."""
        values = dict(settings)
        size_name = "max_iter" if "max_iter" in self.get_setting_names() else "n_estimators"
        for option, name, value in (("--trees", size_name, n_trees), ("--max-depth", "max_depth", max_depth)):
            if value is not None and values.setdefault(name, value) != value:
                raise ParameterError(f"{option} and --set {name} disagree")
        return values

    def infer_task(self, values: Mapping[str, Any]) -> TaskType:
        """Return a task for which `values` could be valid, so that they can be checked before the target is read."""
        return "classification"

    def needs_raw_values(self, values: Mapping[str, Any]) -> bool:
        """Return whether training may read raw numeric values in addition to bin indices."""
        return False

    def get_table_binning(self, binning: BinningParams) -> BinningParams:
        """Return how the input table is binned, given the user's binning parameters."""
        return binning

    def check_parameter_names(self, values: Mapping[str, Any]) -> None:
        if unknown_names := values.keys() - set(self.params_type.get_parameter_names()):
            raise ParameterError(f"the {self.name} learner has no parameter {min(unknown_names)}")

    def require_capability(self, is_supported: bool, feature: str) -> None:
        """Raise ParameterError naming `feature` unless `is_supported`, which is a field of `capabilities`."""
        if not is_supported:
            raise ParameterError(f"{self.plural_name} do not support {feature}")


AnyLearner = Learner[Any, Any, Any]
