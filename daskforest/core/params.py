"""Parameter validation for every interface, the binning parameters, and the base class of learner parameters."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from daskforest.core.dtypes import MAX_BINS
from daskforest.core.errors import ParameterError

TaskType = Literal["classification", "regression"]

TASK_CRITERIA: dict[TaskType, tuple[str, ...]] = {
    "classification": ("gini", "entropy", "log_loss"),
    "regression": ("squared_error", "friedman_mse"),
}
DEFAULT_MAX_BINS = 255
MAX_SEED = 2**32 - 1
DEFAULT_MAX_CATEGORIES = 4095
MAX_DRAWS_PER_ROW = 1000


def is_integer_value(value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> bool:
    """Return whether `value` is an integer, and not a bool, within the inclusive bounds."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum


def is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def is_fraction(value: Any, maximum: float = 1.0) -> bool:
    """Return whether `value` is a float in (0, maximum]. As in scikit-learn, an integer means a count."""
    return is_finite_number(value) and not is_integer_value(value) and 0 < value <= maximum


def is_one_of(value: Any, choices: Collection[str | None]) -> bool:
    return (value is None or isinstance(value, str)) and value in choices


def widen_integers(parameters: object) -> None:
    """Convert the NumPy integers in a frozen dataclass to Python's, which cannot overflow in the planners' sums."""
    vars(parameters).update({name: int(value) for name, value in vars(parameters).items() if is_integer_value(value)})


def validate_parameter(name: str, value: object, is_valid: bool, expected: str) -> None:
    """Raise ParameterError unless `is_valid`. `expected` completes the sentence "NAME must be ..."."""
    if not is_valid:
        raise ParameterError(f"{name} must be {expected}, not {value!r}")


def check_seed(name: str, seed: object) -> None:
    validate_parameter(name, seed, is_integer_value(seed, 0, MAX_SEED), "a whole number in [0, 2**32)")


def check_positive_class(label: object) -> None:
    is_valid = label is None or isinstance(label, str) or is_finite_number(label) or type(label).__name__ == "bool"
    validate_parameter("positive_class", label, is_valid, "None or a class label")


def check_task(task: object) -> None:
    validate_parameter("task", task, is_one_of(task, (None, *TASK_CRITERIA)), " or ".join(TASK_CRITERIA))


@dataclass(frozen=True)
class BinningParams:
    """How values are mapped to bin indices. None selects the default, or the setting of a store that is binned."""

    max_bins: int | None = None
    binning: str | None = None
    categorical_features: Any = None  # names, indices or a boolean mask

    def __post_init__(self) -> None:
        widen_integers(self)
        if is_one_of(self.categorical_features, ["from_dtype"]):  # scikit-learn's name for what None does
            vars(self)["categorical_features"] = None
        columns = self.categorical_features
        validate_parameter(
            "max_bins",
            self.max_bins,
            self.max_bins is None or is_integer_value(self.max_bins, 2, MAX_BINS),
            f"a whole number from 2 to {MAX_BINS}",
        )
        validate_parameter(
            "binning", self.binning, is_one_of(self.binning, (None, "quantile", "random")), "quantile or random"
        )
        is_list = isinstance(columns, Collection) and not isinstance(columns, str)
        validate_parameter("categorical_features", columns, columns is None or is_list, "a list of columns")

    @property
    def n_bins(self) -> int:
        return self.max_bins or DEFAULT_MAX_BINS

    @property
    def max_categories(self) -> int:
        """The number of categories of a column that get their own bin. One more bin pools all the others."""
        return (self.max_bins or DEFAULT_MAX_CATEGORIES) - 1

    @property
    def method(self) -> str:
        return self.binning or "quantile"


@dataclass(frozen=True)
class LearnerParams(ABC):
    """The validated parameters of one training run. Each learner defines a subclass."""

    task: TaskType
    learner: str = field(kw_only=True)  # the learner's name in the registry
    positive_class: object = field(default=None, kw_only=True)  # a class label; it affects scores, never the model

    @classmethod
    def get_parameter_names(cls) -> tuple[str, ...]:
        """Return the names that users can set."""
        return tuple(parameter.name for parameter in fields(cls) if parameter.name not in ("task", "learner"))

    @property
    def parameters(self) -> dict[str, Any]:
        """The value of each of `get_parameter_names()`."""
        return {name: getattr(self, name) for name in self.get_parameter_names()}

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    @abstractmethod
    def to_manifest(self) -> dict[str, Any]:
        """Return the top-level manifest keys that record these parameters, with every key spelled as a literal.

        They include "kind", and "format_version" if the model needs a later version than 1.
        """
