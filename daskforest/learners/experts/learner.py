"""The local experts learner: a model for each region of the table, and a gate that combines them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from daskforest.core.errors import ParameterError
from daskforest.core.filesystem import get_free_disk_bytes
from daskforest.core.params import BinningParams, TaskType, validate_parameter
from daskforest.engine.learner import Learner, TrainingContext
from daskforest.ingestion.binning import ProfiledSource
from daskforest.ingestion.training_data import TrainingData
from daskforest.learners.experts.external_estimators import ExternalEstimator
from daskforest.learners.experts.mixture import ExpertMixture, check_dense_input
from daskforest.learners.experts.params import TREE_LEARNERS, ExpertParams, LinearExpertParams, get_candidate_name
from daskforest.learners.experts.planner import ExpertPlan, create_expert_plan
from daskforest.learners.experts.storage import read_expert_mixture, write_expert_mixture
from daskforest.learners.experts.trainer import ExpertTrainer
from daskforest.runtime.resources import Resources
from daskforest.runtime.runner import Runner
from daskforest.store.binned import BinnedStore
from daskforest.store.blocks import BinnedTable
from daskforest.store.container import ContainerReader, StagedWrite

# The parameter that --trees sets, by learner name.
_SIZE_PARAMETERS = {"forest": "n_estimators", "extra": "n_estimators", "boosting": "max_iter"}


class ExpertLearner(Learner[ExpertParams, ExpertPlan, ExpertMixture]):
    """The registry entry of local experts. It reads the source itself, so its plan has no `storage_location`."""

    name = "experts"
    title = "Local experts"
    plural_name = "local experts"
    params_type = ExpertParams

    def create_plan(
        self,
        data: ProfiledSource | BinnedTable,
        params: ExpertParams,
        binning: BinningParams,
        runner: Runner,
        keeps_model_in_memory: bool,
    ) -> ExpertPlan:
        assert isinstance(data, ProfiledSource | BinnedStore)
        _check_training_data(data, params.task, binning.max_bins)
        for estimator in params.external_estimators:
            _check_external_estimator(estimator, params.task, has_weights=data.schema.weights is not None)
        return create_expert_plan(data, params, runner.resources, get_free_disk_bytes(runner.scratch_root))

    def create_trainer(self, context: TrainingContext[ExpertParams], plan: ExpertPlan) -> ExpertTrainer:
        return ExpertTrainer(context, plan)

    def write_model(self, staged_write: StagedWrite, model: ExpertMixture) -> None:
        write_expert_mixture(staged_write, model)

    def read_model(
        self, reader: ContainerReader, resources: Resources | None, trusted: Sequence[str] | None
    ) -> ExpertMixture:
        return read_expert_mixture(reader, resources, trusted)

    def describe_model(self, model: ExpertMixture) -> dict[str, Any]:
        row_counts = model.region_row_counts
        return {
            "learner": self.name,
            "regions": len(row_counts),
            "rows_in_a_region": {"least": int(row_counts.min()), "most": int(row_counts.max())},
            "experts": Counter(model.expert_names),
            "parameters": model.expert_params.to_manifest()["experts"],
        }

    def needs_raw_values(self, values: Mapping[str, Any]) -> bool:
        return True

    def get_setting_names(self) -> tuple[str, ...]:
        """Add the candidates' parameters, which are set as LEARNER.NAME, such as forest.max_depth."""
        names = [f"linear.{name}" for name in LinearExpertParams._fields]
        for learner in TREE_LEARNERS.values():
            names += [f"{learner.name}.{name}" for name in learner.get_setting_names()]
        return (*super().get_setting_names(), *names)

    def convert_options(
        self, settings: Mapping[str, Any], n_trees: int | None, max_depth: int | None
    ) -> dict[str, Any]:
        values = {name: value for name, value in settings.items() if "." not in name}
        candidates = _parse_candidates(values.get("experts", "linear"))
        for name, value in settings.items():
            learner_name, is_dotted, parameter = name.partition(".")
            if is_dotted:
                _set_candidate_parameter(candidates, f"--set {name}", {learner_name: parameter}, value)
        if n_trees is not None:
            _set_candidate_parameter(candidates, "--trees", _SIZE_PARAMETERS, n_trees)
        if max_depth is not None:
            _set_candidate_parameter(candidates, "--max-depth", dict.fromkeys(TREE_LEARNERS, "max_depth"), max_depth)
        # A candidate without parameters is reduced to its name.
        values["experts"] = [candidate.get("learner") if len(candidate) == 1 else candidate for candidate in candidates]
        return values

    def infer_task(self, values: Mapping[str, Any]) -> TaskType:
        candidates = [candidate for candidate in values.get("experts", ()) if isinstance(candidate, Mapping)]
        tasks = [TREE_LEARNERS["forest"].infer_task(candidate) for candidate in candidates]
        return "regression" if "regression" in tasks else "classification"


def _check_training_data(data: TrainingData, task: TaskType, max_bins: int | None) -> None:
    check_dense_input(data.n_entries is not None)
    data.schema.target.check_task(task)
    if isinstance(data, BinnedStore) and not data.has_raw_values:
        raise ParameterError(f"local experts need raw values; ingest {data.path} again with keep_raw (--keep-raw)")
    if max_bins not in (None, data.schema.max_bins):
        raise ParameterError(
            f"the store was binned with max_bins={data.schema.max_bins}; ingest it again to use {max_bins}"
        )


def _check_external_estimator(estimator: ExternalEstimator, task: TaskType, has_weights: bool) -> None:
    from sklearn.base import is_classifier, is_regressor
    from sklearn.utils.validation import has_fit_parameter

    name = get_candidate_name(estimator)
    supports_task = is_regressor if task == "regression" else is_classifier
    is_valid = hasattr(estimator, "__sklearn_tags__") and supports_task(estimator)
    validate_parameter("an expert", name, is_valid, f"a scikit-learn estimator for {task}")
    for parameter, value in estimator.get_params().items():
        if parameter.endswith("class_weight") and isinstance(value, Mapping):
            raise ParameterError(
                f"{name} is fitted to class indices and not to labels, so its {parameter} cannot be a dict; "
                "use sample_weight instead"
            )
    if has_weights and not has_fit_parameter(estimator, "sample_weight"):
        raise ParameterError(f"the rows have weights, but {name} takes no sample_weight")


def _parse_candidates(value: object) -> list[dict[str, Any]]:
    """Convert the value of --set experts to one dict of parameters for each candidate."""
    specs = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    is_valid = isinstance(specs, list) and all(isinstance(spec, str | dict) for spec in specs)
    validate_parameter("experts", value, is_valid, "comma-separated learner names, or a JSON list")
    assert isinstance(specs, list)
    return [{"learner": spec} if isinstance(spec, str) else dict(spec) for spec in specs]


def _set_candidate_parameter(
    candidates: list[dict[str, Any]], option: str, parameter_by_learner: dict[str, str], value: object
) -> None:
    """Apply a command-line `option` to every candidate whose learner is in `parameter_by_learner`."""
    matches = [candidate for candidate in candidates if str(candidate.get("learner")) in parameter_by_learner]
    if not matches:
        raise ParameterError(f"{option} needs {' or '.join(parameter_by_learner)} among --set experts")
    for candidate in matches:
        parameter = parameter_by_learner[candidate["learner"]]
        existing_value = candidate.setdefault(parameter, value)
        if existing_value != value:
            raise ParameterError(
                f"{option} and the {parameter} of {candidate['learner']} disagree: {value!r} and {existing_value!r}"
            )


LOCAL_EXPERTS = ExpertLearner()
