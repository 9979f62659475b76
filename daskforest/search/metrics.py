"""The `scoring` parameter of a search, which also accepts scikit-learn's names for the metrics."""

from daskforest.core.params import TaskType, is_one_of, validate_parameter
from daskforest.metrics.registry import list_selectable_metrics


def check_scoring(scoring: object, task: TaskType | None) -> None:
    """Raise ParameterError unless `scoring` is None or names a metric for `task`, or for any task if that is None."""
    metrics = list_selectable_metrics(task)
    names = [metric.name for metric in metrics]
    names += [metric.sklearn_name for metric in metrics if metric.sklearn_name]
    expected = f"one of {', '.join(names)}"
    if task:
        expected += f" for {task}"
    validate_parameter("scoring", scoring, is_one_of(scoring, (None, *names)), expected)
