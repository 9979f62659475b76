"""The parameters of local experts, validated once for every interface.

A *candidate spec* is one entry of the `experts` parameter as the user wrote it: a learner name, a dict with the key
"learner" and that learner's parameters, or an external estimator. A *candidate* is its validated form.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from daskforest.core.errors import ParameterError
from daskforest.core.json_values import to_json_value
from daskforest.core.params import (
    LearnerParams,
    TaskType,
    check_positive_class,
    is_finite_number,
    is_fraction,
    is_integer_value,
    is_one_of,
    validate_parameter,
    widen_integers,
)
from daskforest.engine.tree_learner import TreeLearner
from daskforest.learners.boosting.learner import BOOSTING
from daskforest.learners.experts.external_estimators import ExternalEstimator
from daskforest.learners.forest.learner import DECISION_TREE, EXTRA_TREES, RANDOM_FOREST
from daskforest.model.tree_params import TreeParams

TREE_LEARNERS: dict[str, TreeLearner[Any]] = {
    learner.name: learner for learner in (DECISION_TREE, RANDOM_FOREST, EXTRA_TREES, BOOSTING)
}
EXPERT_LEARNER_NAMES = ("linear", *TREE_LEARNERS)
MAX_REGIONS = 2**16

_FORMAT_VERSION = 4

# The default `region_rows` is the largest of these three terms.
_REGION_ROWS_PER_SQRT_ROW = 8
_MIN_REGION_ROWS_PER_FEATURE = 20
_MIN_REGION_ROWS = 256

_DEFAULT_N_DIMENSIONS = 8
_DEFAULT_N_FOLDS = 5
_DEFAULT_N_NEIGHBORS = 4
_DEFAULT_STACK_FRACTION = 0.1

_CHOICES = {
    "partition": ("input", "output"),
    "gate": ("region", "average", "stack"),
    "reduction": (None, "ranking", "pca"),
}
_INTEGER_MINIMUMS = {"region_rows": 1, "guidance_rows": 1, "n_dimensions": 1, "n_folds": 2, "n_neighbors": 1}


class LinearExpertParams(NamedTuple):
    """The parameters of a ridge or logistic regression."""

    alpha: float = 1.0  # the strength of the L2 penalty


@dataclass(frozen=True)
class ExternalEstimatorStub:
    """Replaces an external estimator in a model that was loaded only to be described, and cannot predict."""

    name: str  # of the estimator's class


ExpertCandidate = LinearExpertParams | TreeParams | ExternalEstimator | ExternalEstimatorStub


@dataclass(frozen=True, eq=False)
class ExpertParams(LearnerParams):
    """The parameters as the user set them, with None for a default. docs/experts.md describes each."""

    experts: Any = "linear"  # a candidate spec, or a list or tuple of them
    partition: str = "input"
    gate: str = "region"
    region_rows: int | None = None
    guidance_rows: int | None = None
    reduction: str | None = None
    n_dimensions: int | None = None
    collinearity: float | None = None
    n_folds: int | None = None
    n_neighbors: int | None = None
    stack_fraction: float | None = None

    def __post_init__(self) -> None:
        widen_integers(self)
        self._validate_values()
        self._reject_unused_parameters()

    def _validate_values(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            validate_parameter(name, value, is_one_of(value, choices), " or ".join(map(str, choices)))
        for name, minimum in _INTEGER_MINIMUMS.items():
            value = getattr(self, name)
            is_valid = value is None or is_integer_value(value, minimum)
            validate_parameter(name, value, is_valid, f"None or an integer of at least {minimum}")
        for name in ("collinearity", "stack_fraction"):
            value = getattr(self, name)
            is_valid = value is None or (is_fraction(value) and value < 1)
            validate_parameter(name, value, is_valid, "None or a fraction in (0, 1)")
        check_positive_class(self.positive_class)
        validate_parameter("experts", self.experts, bool(self.candidates), "at least one candidate")

    def _reject_unused_parameters(self) -> None:
        for name, is_used, unused_condition in (
            ("reduction", self.partition == "input", "when partition is output"),
            ("n_dimensions", self.reduction is not None, "when there is no reduction"),
            ("n_folds", len(self.candidates) > 1, "when there is one candidate"),
            ("n_neighbors", self.gate != "region", "when gate is region"),
            ("stack_fraction", self.gate == "stack", "unless gate is stack"),
        ):
            value = getattr(self, name)
            validate_parameter(name, value, is_used or value is None, f"None {unused_condition}")

    def to_manifest(self) -> dict[str, Any]:
        """Encode the parameters, with only the class name of an external estimator. The keys are the file format."""
        specs = [
            {"outside": get_candidate_name(spec)} if is_external_estimator(spec) else spec
            for spec in self.candidate_specs
        ]
        parameters = {
            "experts": specs if isinstance(self.experts, list | tuple) else specs[0],
            "partition": self.partition,
            "gate": self.gate,
            "region_rows": self.region_rows,
            "guidance_rows": self.guidance_rows,
            "reduction": self.reduction,
            "n_dimensions": self.n_dimensions,
            "collinearity": self.collinearity,
            "n_folds": self.n_folds,
            "n_neighbors": self.n_neighbors,
            "stack_fraction": self.stack_fraction,
        }
        if self.positive_class is not None:  # format versions before 6 have no such key
            parameters["positive_class"] = self.positive_class
        return {
            "kind": "experts",
            "format_version": _FORMAT_VERSION,
            "task": self.task,
            "experts": to_json_value(parameters),
        }

    @property
    def candidate_specs(self) -> list[Any]:
        """`experts` as a list."""
        return list(self.experts) if isinstance(self.experts, list | tuple) else [self.experts]

    @cached_property
    def candidates(self) -> list[ExpertCandidate]:
        """The validated form of each of `candidate_specs`."""
        return [_create_candidate(spec, self.task) for spec in self.candidate_specs]

    @property
    def external_estimators(self) -> list[ExternalEstimator]:
        """The candidates that are external estimators, unfitted."""
        return [spec for spec in self.candidate_specs if is_external_estimator(spec)]

    @property
    def requires_raw_values(self) -> bool:
        """Whether fitting an expert needs raw values in addition to bin indices."""
        has_only_trees = all(isinstance(candidate, TreeParams) for candidate in self.candidates)
        return self.collinearity is not None or not has_only_trees

    @property
    def effective_n_dimensions(self) -> int:
        return self.n_dimensions or _DEFAULT_N_DIMENSIONS

    @property
    def effective_n_folds(self) -> int:
        return self.n_folds or _DEFAULT_N_FOLDS

    @property
    def effective_n_neighbors(self) -> int:
        """The number of regions that the gate combines, including the row's region."""
        if self.gate == "region":
            return 1
        return self.n_neighbors or _DEFAULT_N_NEIGHBORS

    @property
    def effective_stack_fraction(self) -> float:
        """The fraction of rows that are held out from the experts."""
        if self.gate != "stack":
            return 0.0
        return self.stack_fraction or _DEFAULT_STACK_FRACTION

    def compute_region_rows(self, n_rows: int, n_features: int) -> int:
        """Return the target size of a region. By default, it and the number of regions both grow as sqrt(n_rows)."""
        default_rows = max(
            _REGION_ROWS_PER_SQRT_ROW * math.isqrt(n_rows), _MIN_REGION_ROWS_PER_FEATURE * n_features, _MIN_REGION_ROWS
        )
        region_rows = self.region_rows or default_rows
        min_rows = math.ceil(n_rows / MAX_REGIONS)
        expected = f"at least {min_rows:,}, for at most {MAX_REGIONS:,} regions"
        validate_parameter("region_rows", region_rows, region_rows >= min_rows, expected)
        return min(region_rows, n_rows)


def is_external_estimator(spec: object) -> bool:
    """Return whether a candidate spec is an external estimator or its stub."""
    return not isinstance(spec, str | Mapping)


def get_candidate_name(spec: object) -> str:
    """Return the learner name of a valid candidate spec, or the class name of an external estimator."""
    if isinstance(spec, str):
        return str(spec)
    if isinstance(spec, Mapping):
        return str(spec["learner"])
    if isinstance(spec, ExternalEstimatorStub):
        return spec.name
    return type(spec).__name__


def _create_candidate(spec: Any, task: TaskType) -> ExpertCandidate:
    expected = f"{', '.join(EXPERT_LEARNER_NAMES)}, a scikit-learn estimator or a list of those"
    if is_external_estimator(spec):
        is_estimator = hasattr(spec, "fit") and not isinstance(spec, type)
        validate_parameter("experts", spec, is_estimator or isinstance(spec, ExternalEstimatorStub), expected)
        return spec
    values = {"learner": spec} if isinstance(spec, str) else dict(spec)
    learner_name = values.pop("learner", None)
    validate_parameter("experts", spec, is_one_of(learner_name, EXPERT_LEARNER_NAMES), expected)
    if learner_name == "linear":
        return _create_linear_params(values)
    for name, expected in (
        ("class_weight", "None, because regions contain different classes; use sample_weight instead"),
        ("positive_class", "None; set it on the ensemble"),
    ):
        validate_parameter(f"an expert's {name}", values.get(name), values.get(name) is None, expected)
    return TREE_LEARNERS[learner_name].create_params(task, values)


def _create_linear_params(values: dict[str, Any]) -> LinearExpertParams:
    unknown_names = set(values) - set(LinearExpertParams._fields)
    if unknown_names:
        raise ParameterError(f"the linear expert has no parameter {min(unknown_names)}")
    params = LinearExpertParams(**values)
    validate_parameter("alpha", params.alpha, is_finite_number(params.alpha) and params.alpha > 0, "a positive number")
    return params
