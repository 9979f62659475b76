"""The parameters that all tree learners share, with scikit-learn's names and meanings."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.json_values import to_json_value
from daskforest.core.params import (
    MAX_DRAWS_PER_ROW,
    TASK_CRITERIA,
    LearnerParams,
    check_positive_class,
    is_finite_number,
    is_fraction,
    is_integer_value,
    is_one_of,
    validate_parameter,
    widen_integers,
)
from daskforest.store.manifest import ManifestSection

_UNLIMITED = 2**60  # stands for no limit, and fits a kernel's int64 with a margin


def _is_non_negative_number(value: Any) -> bool:
    return is_finite_number(value) and value >= 0


def _is_count_or_fraction(value: object, min_count: int, max_fraction: float = 1.0) -> bool:
    return is_integer_value(value, min_count) or is_fraction(value, max_fraction)


def _is_class_weight(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(_is_non_negative_number(weight) for weight in value.values())
    return is_one_of(value, ("balanced", "balanced_subsample"))


@dataclass(frozen=True)
class TreeParams(LearnerParams):
    """The parameters of tree growth, validated on construction.

    Each learner subclasses this, and overrides the *traits* (`is_additive`, `is_single_tree`, `has_rotations` and
    `allows_oblique_splits`) that other code tests instead of the learner's name.
    """

    criterion: str
    max_features: Any
    n_estimators: int = 100
    max_depth: int | None = None
    min_samples_split: float = 2
    min_samples_leaf: float = 1
    min_impurity_decrease: float = 0.0
    bootstrap: bool = True
    max_samples: float | None = None
    min_weight_fraction_leaf: float = 0.0
    max_leaf_nodes: int | None = None
    ccp_alpha: float = 0.0
    class_weight: Any = None
    splitter: str = "best"
    n_rotations: int | None = None

    def __post_init__(self) -> None:
        widen_integers(self)
        for name, is_valid, expected in self._iter_parameter_checks():
            validate_parameter(name, getattr(self, name), is_valid, expected)
        check_positive_class(self.positive_class)
        is_valid = self.bootstrap or self.max_samples is None
        validate_parameter("max_samples", self.max_samples, is_valid, "None when bootstrap is False")
        is_valid = not self.is_single_tree or self.n_estimators == 1
        validate_parameter("n_estimators", self.n_estimators, is_valid, "1 for a tree")
        is_valid = self.effective_n_rotations <= self.n_estimators
        validate_parameter("n_rotations", self.n_rotations, is_valid, f"at most the {self.n_estimators} trees")

    def _iter_parameter_checks(self) -> Iterator[tuple[str, bool, str]]:
        """Yield each parameter's name, whether its value is valid, and a description of the valid values."""
        criteria = TASK_CRITERIA[self.task]
        yield "criterion", is_one_of(self.criterion, criteria), f"{' or '.join(criteria)} for {self.task}"

        is_valid = is_one_of(self.max_features, (None, "sqrt", "log2")) or _is_count_or_fraction(self.max_features, 1)
        yield "max_features", is_valid, "sqrt, log2, None, a whole number from 1, or a fraction in (0, 1]"

        yield "n_estimators", is_integer_value(self.n_estimators, 1), "a whole number from 1"
        yield (
            "max_depth",
            self.max_depth is None or is_integer_value(self.max_depth, 1),
            "None or a whole number from 1",
        )

        is_valid = _is_count_or_fraction(self.min_samples_split, 2)
        yield "min_samples_split", is_valid, "a whole number from 2 or a fraction in (0, 1]"

        is_proper_fraction = is_fraction(self.min_samples_leaf) and self.min_samples_leaf < 1
        is_valid = is_integer_value(self.min_samples_leaf, 1) or is_proper_fraction
        yield "min_samples_leaf", is_valid, "a whole number from 1 or a fraction in (0, 1)"

        yield "min_impurity_decrease", _is_non_negative_number(self.min_impurity_decrease), "a number from 0"
        yield "bootstrap", type(self.bootstrap).__name__ == "bool", "True or False"  # accepts numpy.bool too

        is_valid = self.max_samples is None or _is_count_or_fraction(self.max_samples, 1, max_fraction=math.inf)
        yield "max_samples", is_valid, "None, a whole number from 1 or a positive fraction"

        is_valid = _is_non_negative_number(self.min_weight_fraction_leaf) and self.min_weight_fraction_leaf <= 0.5
        yield "min_weight_fraction_leaf", is_valid, "a number from 0 to 0.5"

        is_valid = self.max_leaf_nodes is None or is_integer_value(self.max_leaf_nodes, 2)
        yield "max_leaf_nodes", is_valid, "None or a whole number from 2"

        yield "ccp_alpha", _is_non_negative_number(self.ccp_alpha), "a number from 0"

        is_valid = self.class_weight is None or (self.task == "classification" and _is_class_weight(self.class_weight))
        expected = "None or, for classification, balanced, balanced_subsample or a dict of weights from 0"
        yield "class_weight", is_valid, expected

        yield "splitter", is_one_of(self.splitter, ("best", "random")), "best or random"

        is_valid = self.n_rotations is None or (self.has_rotations and is_integer_value(self.n_rotations, 1))
        yield "n_rotations", is_valid, "None or, for the rotation learner, a whole number from 1"

    @property
    def is_additive(self) -> bool:
        """Whether the trees' leaf values are summed into scores, as in boosting, and not averaged."""
        return False

    @property
    def is_single_tree(self) -> bool:
        """Whether the model is one decision tree, and not an ensemble."""
        return False

    @property
    def has_rotations(self) -> bool:
        """Whether each tree reads a random rotation of the numeric features."""
        return False

    @property
    def allows_oblique_splits(self) -> bool:
        """Whether a split may test a weighted sum of raw feature values."""
        return False

    def with_n_estimators(self, n_estimators: int) -> Self:
        """Return the parameters of an ensemble of `n_estimators` such trees."""
        return replace(self, n_estimators=n_estimators)

    def to_single_tree(self) -> Self:
        """Return the parameters that describe one tree of the ensemble as a model of its own."""
        return replace(self, n_estimators=1, bootstrap=False, max_samples=None)

    @classmethod
    @abstractmethod
    def from_manifest(cls, section: ManifestSection) -> Self:
        """Decode the manifest's "growth" object."""

    def encode_tree_parameters(self) -> dict[str, Any]:
        """Return the keys of the manifest's "growth" object that all tree learners write."""
        class_weight = self.class_weight
        if isinstance(class_weight, Mapping):  # stored as pairs, because JSON keys are strings and labels need not be
            class_weight = list(class_weight.items())
        values = {
            "task": self.task,
            "criterion": self.criterion,
            "max_features": self.max_features,
            "n_estimators": self.n_estimators,
            "max_depth": self.max_depth,
            "min_samples_split": self.min_samples_split,
            "min_samples_leaf": self.min_samples_leaf,
            "min_impurity_decrease": self.min_impurity_decrease,
            "bootstrap": self.bootstrap,
            "max_samples": self.max_samples,
            "min_weight_fraction_leaf": self.min_weight_fraction_leaf,
            "max_leaf_nodes": self.max_leaf_nodes,
            "ccp_alpha": self.ccp_alpha,
            "class_weight": class_weight,
            "splitter": self.splitter,
            "learner": self.learner,
        }
        if self.has_rotations:  # format version 1 has no such key
            values["n_rotations"] = self.n_rotations
        if self.positive_class is not None:  # format versions before 6 have no such key
            values["positive_class"] = self.positive_class
        return dict(to_json_value(values))

    def count_trees_per_round(self, n_outputs: int) -> int:
        """Return the trees in a boosting round: one per class, but only one for two classes. It is 1 for a forest."""
        return n_outputs if self.is_additive and n_outputs > 2 else 1

    @property
    def has_pruning(self) -> bool:
        """Whether finished trees are pruned; see model/pruning.py."""
        return self.max_leaf_nodes is not None or self.ccp_alpha > 0

    @property
    def effective_n_rotations(self) -> int:
        """The number of rotations: by default one per tree, and 0 for a learner without rotations."""
        if not self.has_rotations:
            return 0
        return self.n_rotations or self.n_estimators

    def get_rotation_index(self, tree_index: int) -> int:
        """Return a tree's rotation, or 0 without rotations. Consecutive trees share one, in nearly equal groups."""
        return tree_index * self.effective_n_rotations // self.n_estimators

    def get_first_tree_index(self, rotation_index: int) -> int:
        """Return the index of the first tree that uses this rotation."""
        return divide_rounding_up(rotation_index * self.n_estimators, max(self.effective_n_rotations, 1))

    @property
    def effective_max_depth(self) -> int:
        """The depth limit. A tree that is pruned to `max_leaf_nodes` is at most `max_leaf_nodes - 1` deep."""
        return int(min(self.max_depth or _UNLIMITED, (self.max_leaf_nodes or _UNLIMITED) - 1, _UNLIMITED))

    def resolve_max_features(self, n_features: int) -> int:
        """Return the number of candidate features per node."""
        if self.max_features is None:
            return n_features
        if is_integer_value(self.max_features):
            return int(min(self.max_features, n_features))
        if self.max_features == "sqrt":
            return max(1, math.isqrt(n_features))
        if self.max_features == "log2":
            return max(1, n_features.bit_length() - 1)
        return max(1, int(self.max_features * n_features))

    def resolve_min_samples_leaf(self, n_rows: int) -> int:
        """Return `min_samples_leaf` as a row count."""
        return _resolve_row_count(self.min_samples_leaf, n_rows)

    def resolve_min_samples_split(self, n_rows: int) -> int:
        """Return `min_samples_split` as a row count."""
        return max(2, _resolve_row_count(self.min_samples_split, n_rows))

    def compute_bootstrap_size(self, n_rows: int, unmasked_rows: int | None = None) -> int | None:
        """Return the expected size of a bootstrap sample, or None when each tree takes every row once.

        A fractional `max_samples` is relative to the rows, or to `unmasked_rows`, and never to the sum of the weights.
        """
        if not self.bootstrap:
            return None
        if self.max_samples is None:
            return n_rows
        if is_integer_value(self.max_samples):
            n_draws = int(self.max_samples)
        else:
            n_draws = max(1, int(self.max_samples * (unmasked_rows or n_rows)))
        is_valid = n_draws <= MAX_DRAWS_PER_ROW * n_rows
        expected = f"at most {MAX_DRAWS_PER_ROW} times the table's rows"
        validate_parameter("max_samples", self.max_samples, is_valid, expected)
        return n_draws


def _resolve_row_count(count_or_fraction: float, n_rows: int) -> int:
    if is_integer_value(count_or_fraction):
        return int(min(count_or_fraction, _UNLIMITED))
    return math.ceil(count_or_fraction * n_rows)


def decode_tree_parameters(section: ManifestSection) -> dict[str, Any]:
    """Return the keyword arguments of `TreeParams`, which its subclasses also take. The dict keys are field names."""
    class_weight = section.get_value("class_weight")
    return {
        "task": section.get_choice("task", TASK_CRITERIA),
        "criterion": section.get_value("criterion"),
        "max_features": section.get_value("max_features"),
        "n_estimators": section.get_value("n_estimators"),
        "max_depth": section.get_value("max_depth"),
        "min_samples_split": section.get_value("min_samples_split"),
        "min_samples_leaf": section.get_value("min_samples_leaf"),
        "min_impurity_decrease": section.get_value("min_impurity_decrease"),
        "bootstrap": section.get_value("bootstrap"),
        "max_samples": section.get_value("max_samples"),
        "min_weight_fraction_leaf": section.get_value("min_weight_fraction_leaf"),
        "max_leaf_nodes": section.get_value("max_leaf_nodes"),
        "ccp_alpha": section.get_value("ccp_alpha"),
        "class_weight": dict(class_weight) if isinstance(class_weight, list) else class_weight,
        "splitter": section.get_value("splitter"),
        "learner": section.get_value("learner"),
        "n_rotations": section.get_value("n_rotations", default=None),
        "positive_class": section.get_value("positive_class", default=None),
    }
