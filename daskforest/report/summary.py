"""Summarize a model in a few lines, for notebooks and for the header of the report."""

import numpy as np

from daskforest.api.models import get_model_learner
from daskforest.core.dtypes import Array
from daskforest.metrics.labels import resolve_positive_index
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.report.rendering import format_number, format_truncated_text, render_template
from daskforest.runtime.memory import format_bytes

_MAX_LISTED_COLUMNS = 8
_MAX_LISTED_CLASSES = 6
_MAX_CLASS_CHARACTERS = 20


def format_model_title(model: TreeEnsemble) -> str:
    """Return a heading such as "Random forest for price"."""
    target_names = model.metadata.schema.target.names or ["y"]
    return f"{get_model_learner(model).title} for {', '.join(map(format_truncated_text, target_names))}"


def get_model_properties(model: TreeEnsemble, positive_class: object) -> dict[str, str]:
    """Return formatted values by their labels, without reading the trees."""
    metadata = model.metadata
    schema = metadata.schema
    properties = {"Task": _format_task(metadata.classes)}
    positive_index = resolve_positive_index(metadata, positive_class)
    if positive_index is not None:
        properties["Positive class"] = format_truncated_text(metadata.classes[positive_index], _MAX_CLASS_CHARACTERS)
    properties["Trained on"] = f"{metadata.n_rows:,} rows of {schema.n_columns:,} columns"
    if schema.categories:
        properties["Trained on"] += f" ({len(schema.categories):,} categorical)"
    properties["Trees"] = f"{len(model):,}, with {model.n_leaves:,} leaves"
    properties["Size"] = format_bytes(model.loaded_bytes)
    return properties


def render_model_summary(model: TreeEnsemble, oob_score: float | None, positive_class: object) -> str:
    """Return an HTML fragment. It has no importances for a stored model, because they would read every tree."""
    properties = get_model_properties(model, positive_class)
    if oob_score is not None:
        properties["Out-of-bag score"] = format_number(oob_score)
    top_importances = []
    if not model.metadata.params.has_rotations and not isinstance(model, StoredTreeEnsemble):
        importances = model.feature_importances
        top_importances = [
            (model.metadata.schema.get_column_name(column), importances[column])
            for column in np.argsort(-importances, kind="stable")[:_MAX_LISTED_COLUMNS]
            if importances[column]
        ]
    title = format_model_title(model)
    return render_template("summary.html", title=title, properties=properties, top_importances=top_importances)


def _format_task(classes: Array) -> str:
    if not len(classes):
        return "regression"
    labels = [format_truncated_text(label, _MAX_CLASS_CHARACTERS) for label in classes[:_MAX_LISTED_CLASSES]]
    if len(classes) > _MAX_LISTED_CLASSES:
        labels.append("…")
    return f"{len(classes):,} classes: {', '.join(labels)}"
