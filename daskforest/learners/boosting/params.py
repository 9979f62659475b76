"""The parameters of gradient boosting."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from daskforest.core.json_values import to_json_value
from daskforest.core.params import (
    TaskType,
    is_finite_number,
    is_fraction,
    is_integer_value,
    is_one_of,
    validate_parameter,
)
from daskforest.model.tree_params import TreeParams, decode_tree_parameters
from daskforest.store.manifest import ManifestSection

TASK_LOSSES: dict[TaskType, tuple[str, ...]] = {
    "classification": ("log_loss",),
    "regression": ("squared_error", "absolute_error"),
}
MAX_LEARNING_RATE = 16

_FORMAT_VERSION = 3
_MAX_RELATIVE_TOL = 1e-5  # of the initial loss; applies only to the default `tol`
_AUTO_EARLY_STOPPING_ROWS = 10_000  # early_stopping="auto" is enabled on a larger table


@dataclass(frozen=True)
class BoostingParams(TreeParams):
    """The parameters of scikit-learn's histogram boosting. `n_estimators` holds its `max_iter`."""

    loss: str = ""
    learning_rate: float = 0.1
    l2_regularization: float = 0.0
    subsample: float = 1.0
    early_stopping: bool | str = "auto"
    scoring: str = "loss"
    validation_fraction: float | None = 0.1
    n_iter_no_change: int = 10
    tol: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        losses = TASK_LOSSES[self.task]
        validate_parameter("loss", self.loss, is_one_of(self.loss, losses), f"{' or '.join(losses)} for {self.task}")

        is_valid = is_finite_number(self.learning_rate) and 0 < self.learning_rate <= MAX_LEARNING_RATE
        validate_parameter("learning_rate", self.learning_rate, is_valid, f"a number in (0, {MAX_LEARNING_RATE}]")

        is_valid = is_finite_number(self.l2_regularization) and self.l2_regularization >= 0
        validate_parameter("l2_regularization", self.l2_regularization, is_valid, "a non-negative number")

        is_valid = is_finite_number(self.subsample) and 0 < self.subsample <= 1
        validate_parameter("subsample", self.subsample, is_valid, "a fraction in (0, 1]")

        is_valid = isinstance(self.early_stopping, bool | np.bool_) or is_one_of(self.early_stopping, ["auto"])
        validate_parameter("early_stopping", self.early_stopping, is_valid, "auto, True or False")

        is_valid = is_one_of(self.scoring, ["loss"])
        validate_parameter("scoring", self.scoring, is_valid, "loss, the only metric that early stopping supports")

        size = self.validation_fraction
        is_valid = size is None or is_integer_value(size, 1) or (is_fraction(size) and size < 1)
        validate_parameter("validation_fraction", size, is_valid, "None, a positive integer or a fraction in (0, 1)")

        is_valid = is_integer_value(self.n_iter_no_change, 1)
        validate_parameter("n_iter_no_change", self.n_iter_no_change, is_valid, "a positive integer")

        validate_parameter("tol", self.tol, is_finite_number(self.tol) and self.tol >= 0, "a non-negative number")

    @classmethod
    def get_parameter_names(cls) -> tuple[str, ...]:
        return (
            "max_iter",
            "max_leaf_nodes",
            "max_depth",
            "min_samples_leaf",
            "max_features",
            "class_weight",
            "loss",
            "learning_rate",
            "l2_regularization",
            "subsample",
            "early_stopping",
            "scoring",
            "validation_fraction",
            "n_iter_no_change",
            "tol",
            "positive_class",
        )

    @property
    def max_iter(self) -> int:
        return self.n_estimators

    @property
    def is_additive(self) -> bool:
        return True

    def to_manifest(self) -> dict[str, Any]:
        values = {
            "loss": self.loss,
            "learning_rate": self.learning_rate,
            "l2_regularization": self.l2_regularization,
            "subsample": self.subsample,
            "early_stopping": self.early_stopping,
            "scoring": self.scoring,
            "validation_fraction": self.validation_fraction,
            "n_iter_no_change": self.n_iter_no_change,
            "tol": self.tol,
        }
        values = self.encode_tree_parameters() | to_json_value(values)
        return {"kind": "boosting", "format_version": _FORMAT_VERSION, "growth": values}

    @classmethod
    def from_manifest(cls, section: ManifestSection) -> Self:
        """Decode the manifest's "growth" object."""
        return cls(
            **decode_tree_parameters(section),
            loss=section.get_value("loss"),
            learning_rate=section.get_value("learning_rate"),
            l2_regularization=section.get_value("l2_regularization"),
            subsample=section.get_value("subsample"),
            early_stopping=section.get_value("early_stopping"),
            scoring=section.get_value("scoring"),
            validation_fraction=section.get_value("validation_fraction"),
            n_iter_no_change=section.get_value("n_iter_no_change"),
            tol=section.get_value("tol"),
        )

    def is_early_stopping_enabled(self, n_rows: int) -> bool:
        """Resolve `early_stopping` for a table of `n_rows`."""
        if isinstance(self.early_stopping, str):
            return n_rows > _AUTO_EARLY_STOPPING_ROWS
        return bool(self.early_stopping)

    def resolve_tol(self, initial_loss: float) -> float:
        """Return `tol`. The default is reduced for a small loss, or a target in small units would stop at once."""
        if self.tol == BoostingParams.tol:
            return min(self.tol, _MAX_RELATIVE_TOL * initial_loss)
        return self.tol

    def resolve_validation_fraction(self, n_rows: int) -> float:
        """Return the fraction of the rows to hold out, or 0 for none. An integer parameter is a row count."""
        size = self.validation_fraction
        if size is None or not self.is_early_stopping_enabled(n_rows):
            return 0.0
        validate_parameter("validation_fraction", size, size < n_rows, f"less than the table's {n_rows:,} sample(s)")
        return size / n_rows if is_integer_value(size) else size
