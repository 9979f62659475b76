"""Class labels in scoring: matching them to a model's classes, the positive class, and the default metric."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError, ParameterError
from daskforest.core.letter_case import fold_case
from daskforest.core.schema import TargetSchema
from daskforest.ingestion import read_planner
from daskforest.metrics.registry import ACCURACY, LOG_LOSS, R2, ROC_AUC, Metric
from daskforest.model.metadata import ModelMetadata
from daskforest.readers.columns import is_text, to_category_names
from daskforest.readers.source import RowRange, Source
from daskforest.readers.tasks import create_row_range_tasks
from daskforest.runtime.runner import Runner

_INDICATOR_LABELS = (["0", "1"], ["false", "true"])  # negative, positive
_RARE_CLASS_RATIO = 0.4  # of the mean class weight: 20% of the rows with two classes
_MIN_ROC_AUC_ROWS = 25  # in the rare class, so that a holdout gets several
_MIN_EXPECTED_ROWS = 5  # a class that is expected this often is absent by chance less than 1% of the time
_MAX_LISTED_CLASSES = 6


def _normalize_labels(labels: pa.Array) -> pa.Array:
    """Return labels as lower-case text, in which 3, 3.0 and " 3" are equal."""
    return fold_case(to_category_names(labels))


def find_class_indices(labels: pa.Array, classes: Array) -> Array:
    """Return each label's index in `classes`, or -1 for an unknown label.

    An exact match wins. Otherwise number formatting is ignored, and so is letter case unless it distinguishes two
    classes. The labels 0 and 1 are equivalent to false and true.
    """
    labels = labels.dictionary_encode()
    class_array = pa.array(classes)
    distinct_labels = labels.dictionary
    matches = [pc.index_in(to_category_names(distinct_labels), to_category_names(class_array))]
    if is_text(distinct_labels.type) and is_text(class_array.type):
        matches.insert(0, pc.index_in(distinct_labels, class_array.cast(distinct_labels.type)))
    normalized_classes = _normalize_labels(class_array)
    class_name_sets = [normalized_classes] if len(normalized_classes.unique()) == len(classes) else []
    if normalized_classes.to_pylist() in _INDICATOR_LABELS:
        class_name_sets = [pa.array(names, normalized_classes.type) for names in _INDICATOR_LABELS]
    matches += [pc.index_in(_normalize_labels(distinct_labels), names) for names in class_name_sets]
    return pc.coalesce(*matches).fill_null(-1).take(labels.indices).to_numpy()


def _format_classes(classes: Sequence[object]) -> str:
    listed = ", ".join(map(repr, classes[:_MAX_LISTED_CLASSES]))
    return listed if len(classes) <= _MAX_LISTED_CLASSES else f"{listed}, ..."


def find_positive_index(target: TargetSchema, is_regression: bool, positive_class: object = None) -> int | None:
    """Return the index of the positive class, or None unless the task is binary classification.

    Without `positive_class`, it is 1 or true if the labels are 0/1 or booleans. For other labels it is the class with
    the lower total weight in training, and the second class on a tie.
    """
    classes = np.empty(0) if is_regression or target.classes is None else target.classes
    if len(classes) != 2:
        if positive_class is not None:
            task = "a regression" if is_regression else f"a classification into {len(classes):,} class(es)"
            raise ParameterError(f"positive_class (--positive-class) requires two classes, but this is {task}")
        return None
    if positive_class is not None:
        (index,) = find_class_indices(pa.array([str(positive_class)]), classes)
        if index < 0:
            raise ParameterError(
                f"positive_class (--positive-class) must be one of {_format_classes(classes.tolist())}, "
                f"not {positive_class!r}"
            )
        return int(index)
    names = _normalize_labels(pa.array(classes)).to_pylist()
    for negative_name, positive_name in _INDICATOR_LABELS:
        if sorted(names) == [negative_name, positive_name]:
            return int(names.index(positive_name))
    return 0 if target.class_weights and target.class_weights[0] < target.class_weights[1] else 1


def resolve_positive_index(metadata: ModelMetadata, positive_class: object = None) -> int | None:
    """Return `find_positive_index` for a model. `positive_class` overrides the one that it was trained with."""
    label = metadata.params.positive_class if positive_class is None else positive_class
    return find_positive_index(metadata.schema.target, metadata.params.is_regression, label)


def has_rare_class(class_weights: Sequence[float] | Array) -> bool:
    """Return whether the classes, given their total weights, are too imbalanced for accuracy to be informative."""
    present_weights = [weight for weight in class_weights if weight > 0]
    return bool(present_weights and min(present_weights) < _RARE_CLASS_RATIO * np.mean(present_weights))


def choose_default_metric(metadata: ModelMetadata, scored_class_weights: Array | None = None) -> Metric:
    """Return the metric that is used when `scoring` is None.

    `scored_class_weights` is the total weight of each class in the scored table, if that is not the training table.
    """
    if metadata.params.is_regression:
        return R2
    training_weights = np.array(metadata.schema.target.class_weights)
    scored_weights = training_weights if scored_class_weights is None else scored_class_weights
    if not has_rare_class(training_weights) and not has_rare_class(scored_weights):
        return ACCURACY
    rare_row_count = metadata.n_rows * training_weights.min() / training_weights.sum()
    is_rankable = len(metadata.classes) == 2 and scored_weights.all() and rare_row_count >= _MIN_ROC_AUC_ROWS
    return ROC_AUC if is_rankable else LOG_LOSS


def count_labels(class_indices: Array, weights: Array | None, n_classes: int) -> Array:
    """Return float64[2, n_classes + 1]: the row count and the total weight of each class, and then of unknown labels.

    For a regression, `n_classes` is 0 and the counts are 0.
    """
    if not n_classes:
        return np.zeros((2, 1))
    bins = class_indices % (n_classes + 1)  # maps -1 to the last bin
    row_counts = np.bincount(bins if weights is None else bins[weights > 0], minlength=n_classes + 1)
    return np.array([row_counts, np.bincount(bins, weights, n_classes + 1)], float)


def check_labels(label_counts: Array, metadata: ModelMetadata, source: Source, runner: Runner) -> None:
    """Raise DataError if the table's labels are encoded differently from the model's classes.

    That is so if most rows have an unknown label, or if unknown labels occur while an expected class is absent. A few
    rows of a class that training did not contain are no error. `label_counts` is the sum of `count_labels`.
    """
    class_row_counts = label_counts[0, :-1]
    unknown_row_count = label_counts[0, -1]
    if not unknown_row_count:
        return
    row_count = label_counts[0].sum()
    training_weights = np.array(metadata.schema.target.class_weights)
    is_frequent = row_count * training_weights >= _MIN_EXPECTED_ROWS * training_weights.sum()
    is_expected = is_frequent | (len(class_row_counts) == 2)
    if 2 * unknown_row_count <= row_count and class_row_counts[is_expected].all():
        return
    runner = runner if source.is_readable_by_workers else runner.local_runner
    batch_rows = read_planner.compute_batch_rows(source.values_per_row, runner.resources)
    row_ranges = source.split_row_ranges(runner.count_live_threads())
    tasks = create_row_range_tasks(
        _find_unknown_label, source, row_ranges, runner, classes=metadata.classes, batch_rows=batch_rows
    )
    row, label = next(filter(None, runner.run_tasks(tasks)))
    raise DataError(
        f"the labels do not match the model's classes ({_format_classes(metadata.classes.tolist())}): "
        f"{unknown_row_count:,.0f} of {row_count:,.0f} rows have no known class, "
        f"such as {label!r} in row {row + 1:,}; "
        "relabel the rows, or pass another target (--target)"
    )


def _find_unknown_label(
    source: Source, row_range: RowRange, classes: Array, batch_rows: int
) -> tuple[int, object] | None:
    """Return the index and label of the first row of `row_range` whose label is not in `classes`."""
    first_row = row_range[0]
    for batch in source.read(row_range, batch_rows):
        unknown_rows = np.flatnonzero(find_class_indices(batch.targets[0], classes) < 0)
        if len(unknown_rows):
            return first_row + int(unknown_rows[0]), batch.targets[0][unknown_rows[0]].as_py()
        first_row += batch.n_rows
    return None
