"""Resolve which columns of a table are model inputs, targets, weights or passthrough columns.

A `ColumnRequest` names the columns, and `select_columns` resolves it to a `ColumnSelection` of *positions*: indices
of columns in the table.
"""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskforest.core.errors import DataError
from daskforest.core.params import is_integer_value
from daskforest.core.schema import Schema
from daskforest.readers.columns import MISSING_TEXT

_MAX_LISTED_NAMES = 12  # in an error message


@dataclass(frozen=True)
class ColumnRequest:
    """The columns that a caller needs from a table. The field names are part of a checkpoint's input digest."""

    targets: Sequence[str] = ()
    weight: str | None = None
    categorical: Any = None  # the user's `categorical_features`: names, or indices or a boolean mask of the features
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()  # passthrough columns, which are copied to the prediction output
    schema: Schema | None = None  # the model's schema at prediction; None in training
    model_name: str = "the model"  # for error messages
    is_weight_required: bool = True  # if False, a table that lacks the column `weight` is unweighted
    is_regression: bool = False  # if True, the target must hold numbers

    @property
    def required_names(self) -> list[str]:
        """The names of the model's inputs, the targets, the passthrough columns and the weight."""
        input_names = self.schema.input_names if self.schema is not None else None
        weight_names = [self.weight] if self.weight else []
        return [*(input_names or ()), *self.targets, *self.keep, *weight_names]

    @property
    def known_name(self) -> str | None:
        """One name that the table's header must contain: the model's first input, or else the first target."""
        if self.schema is not None and self.schema.input_names:
            return self.schema.input_names[0]
        return next(iter(self.targets), None)


class ColumnSelection(NamedTuple):
    """The positions of the requested columns."""

    columns: Sequence[int]  # the model's input columns, in the model's order
    targets: list[int]
    weights: list[int]  # at most one
    passthrough: list[int]
    categorical: frozenset[int]  # read as text, even if they hold numbers
    has_literal_labels: bool  # if True, a target value such as "NA" is a class and not a missing value


def normalize_name(name: str) -> str:
    """Return a key under which names match regardless of letter case, surrounding whitespace and Unicode form."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def format_column_label(label: Hashable) -> str:
    """Format a column label of any type as text, as pandas writes it to Parquet."""
    if isinstance(label, tuple):
        return str(tuple(element.item() if isinstance(element, np.generic) else element for element in label))
    return str(label)


class Header:
    """An index of column names. `table_description` identifies their table in error messages."""

    def __init__(self, names: Sequence[str], table_description: str = "the table") -> None:
        self._names = names
        self._table_description = table_description
        self._exact_positions = {name: position for position, name in enumerate(names)}
        self._normalized_positions = {normalize_name(name): position for position, name in enumerate(names)}
        self._exact_counts = Counter(names)
        self._normalized_counts = Counter(map(normalize_name, names))

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._normalized_positions

    def find(self, label: Hashable, role: str = "column") -> int:
        """Return the position of the only column that matches `label` exactly, or else after `normalize_name`.

        Raise DataError if no column or several match. The message calls the column a `role`.
        """
        name = format_column_label(label)
        if self._exact_counts[name] == 1:
            return self._exact_positions[name]
        normalized_name = normalize_name(name)
        if self._normalized_counts[normalized_name] == 1:
            return self._normalized_positions[normalized_name]
        if self._normalized_counts[normalized_name] > 1:
            raise DataError(f"{self._table_description} has more than one column named {name!r}")
        raise DataError(f"{self._table_description} has no {role} {name!r}; {self._suggest_names(name)}")

    def _suggest_names(self, name: str) -> str:
        if close_matches := difflib.get_close_matches(name, self._names, n=1):
            return f"did you mean {close_matches[0]!r}?"
        listed_names = ", ".join(map(repr, self._names[:_MAX_LISTED_NAMES]))
        if len(self._names) > _MAX_LISTED_NAMES:
            listed_names += ", ..."
        return f"its columns are {listed_names}"


def select_columns(
    names: Sequence[str] | None, n_columns: int, request: ColumnRequest, index_positions: Collection[int] = ()
) -> ColumnSelection:
    """Resolve `request` for a table of `n_columns` columns, and raise DataError if the table does not satisfy it.

    `index_positions` are columns that only number the rows, such as a saved pandas index. They are not model inputs.
    """
    header = Header(names or ())
    schema = request.schema
    targets = [header.find(name, "target column") for name in request.targets]
    weights = []
    if request.weight and (request.is_weight_required or request.weight in header):
        weights = [header.find(str(request.weight), "weight column")]
    passthrough = [header.find(name) for name in request.keep]
    if len({*targets, *weights}) < len(targets) + len(weights):
        raise DataError(
            f"a column is named more than once among the targets {list(request.targets)} and the weight "
            f"{request.weight!r}"
        )

    inputs: Sequence[int] = range(n_columns)
    if schema is not None and schema.input_names and names and _can_match_by_name(schema.input_names, names):
        inputs = [header.find(name, "feature column") for name in schema.input_names]
    elif names:
        excluded = {*targets, *weights, *index_positions, *(header.find(name) for name in request.drop)}
        if schema is not None and n_columns - len(excluded) != schema.n_columns:
            excluded.update(passthrough)  # they count as inputs only if that gives the model's number of columns
        inputs = [position for position in inputs if position not in excluded]
    elif request.drop:
        raise DataError(f"cannot drop {list(request.drop)}: the table's columns have no names")

    if schema is None:
        _check_training_inputs(inputs, names, header)
        categorical = _resolve_categorical_features(request.categorical, header, inputs)
        has_literal_labels = categorical.issuperset(targets)
        return ColumnSelection(inputs, targets, weights, passthrough, categorical, has_literal_labels)
    if len(inputs) != schema.n_columns:
        raise DataError(
            f"X has {len(inputs)} features, but {request.model_name} is expecting {schema.n_columns} features as input"
        )
    has_text_target = schema.target.centers is None
    class_targets = targets if has_text_target else []
    classes = schema.target.classes if class_targets else None
    has_literal_labels = classes is not None and not set(MISSING_TEXT.to_pylist()).isdisjoint(classes)
    categorical = frozenset([*(inputs[column_index] for column_index in schema.categories), *class_targets])
    return ColumnSelection(inputs, targets, weights, passthrough, categorical, has_literal_labels)


def _can_match_by_name(trained_names: Sequence[str], names: Sequence[str]) -> bool:
    """Return False if one side has a frame's default labels, 0 to n - 1, and the other side has none of them."""
    if _has_default_labels(trained_names) or _has_default_labels(names):
        return not set(trained_names).isdisjoint(names)
    return True


def _has_default_labels(names: Sequence[str]) -> bool:
    return list(names) == [str(position) for position in range(len(names))]


def _check_training_inputs(inputs: Sequence[int], names: Sequence[str] | None, header: Header) -> None:
    if names:
        for position in inputs:
            header.find(names[position])  # raises for a duplicate name
    if not inputs:  # scikit-learn's estimator checks require this wording
        raise DataError(
            "the table has no feature columns: 0 feature(s) (shape=(1, 0)) while a minimum of 1 is required."
        )


def _resolve_categorical_features(categorical_features: Any, header: Header, inputs: Sequence[int]) -> frozenset[int]:
    """Return the positions that the user declared categorical. Indices and masks refer to `inputs`."""
    entries = [] if categorical_features is None else list(categorical_features)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != len(inputs):
            raise DataError(f"categorical_features has {len(entries)} entries for {len(inputs)} features")
        return frozenset(position for position, is_categorical in zip(inputs, entries, strict=True) if is_categorical)
    for entry in entries:
        if not isinstance(entry, str) and not is_integer_value(entry, 0, len(inputs) - 1):
            raise DataError(
                f"categorical_features holds {entry!r}; expected a column name or an index from 0 to {len(inputs) - 1}"
            )
    return frozenset(header.find(entry) if isinstance(entry, str) else inputs[entry] for entry in entries)
