"""Describe a model's first tree for the report's diagram: its top levels, or all of a tree that has rules."""

from typing import NamedTuple

import numpy as np

from daskforest.api.models import get_model_learner
from daskforest.core.dtypes import Array
from daskforest.core.schema import ColumnType, Schema
from daskforest.model.metadata import TreeMetadata
from daskforest.model.nodes import SplitConditions, build_node_arrays, build_split_conditions
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.trees import join_fragments
from daskforest.model.truncation import iter_truncated_fragments
from daskforest.report.rendering import format_column_value, format_number, format_truncated_text

_PREVIEW_DEPTH = 3
_MAX_FULL_TREE_DEPTH = 40  # the template is recursive; deeper nodes appear only in the rules
_MAX_LISTED_CATEGORIES = 3
_MAX_LISTED_TARGETS = 3
_MAX_CATEGORY_CHARACTERS = 18
_MAX_CLASS_CHARACTERS = 20
_MISSING_MARKER = " ∅"


class PreviewNode(NamedTuple):
    """One box of the diagram, with its text already formatted."""

    condition: str  # which of its parent's rows it receives; empty for the root
    weight_fraction: float  # of the root's weight
    prediction: str
    column_name: str | None  # of its split; None if it has no children in the diagram
    children: list["PreviewNode"]


def build_tree_preview(model: TreeEnsemble) -> PreviewNode:
    """Return the root of the diagram. The model must not have rotations."""
    metadata = model.metadata
    schema = metadata.tree_schema
    max_depth = _MAX_FULL_TREE_DEPTH if get_model_learner(model).capabilities.rules else _PREVIEW_DEPTH
    tree = join_fragments(iter_truncated_fragments(model, 0, max_depth))
    nodes = build_node_arrays(tree, metadata)
    conditions = build_split_conditions(tree, schema)
    is_split = nodes.children_left >= 0
    split_indices = is_split.cumsum() - 1  # by node
    node_weights = nodes.weighted_n_node_samples

    def build_node(node: int, condition: str) -> PreviewNode:
        weight_fraction = node_weights[node] / node_weights[0]
        prediction = _format_prediction(nodes.value[node].reshape(-1), metadata)
        if not is_split[node]:
            return PreviewNode(condition, weight_fraction, prediction, None, [])
        left_condition, right_condition = _format_branch_conditions(conditions, split_indices[node], schema)
        children = [
            build_node(nodes.children_left[node], left_condition),
            build_node(nodes.children_right[node], right_condition),
        ]
        column_name = schema.get_column_name(nodes.feature[node])
        return PreviewNode(condition, weight_fraction, prediction, column_name, children)

    return build_node(0, "")


def _format_prediction(node_values: Array, metadata: TreeMetadata) -> str:
    if metadata.params.is_additive:
        return f"{node_values.item():+.3g}"
    if metadata.params.is_regression:
        return ", ".join(map(format_number, node_values[:_MAX_LISTED_TARGETS]))
    label = format_truncated_text(metadata.classes[node_values.argmax()], _MAX_CLASS_CHARACTERS)
    return f"{label} ({node_values.max():.0%})"


def _format_branch_conditions(conditions: SplitConditions, split_index: int, schema: Schema) -> tuple[str, str]:
    """Return the text for the left and the right branch, with a marker on the one that missing values take."""
    column = int(conditions.columns[split_index])
    threshold = conditions.thresholds[split_index]
    missing_go_left = conditions.missing_go_left[split_index]
    is_categorical = column in schema.categories
    separates_only_missing = (
        threshold == np.inf or conditions.is_strict[split_index] or (is_categorical and threshold < 0)
    )
    if separates_only_missing:
        return ("missing", "present") if missing_go_left else ("present", "missing")

    if is_categorical:
        left_text, right_text = _format_category_branches(conditions, split_index, schema.categories[column])
    elif schema.column_types[column] == ColumnType.BOOLEAN:
        left_text, right_text = "false", "true"
    else:
        threshold_text = format_column_value(threshold, schema, column)
        left_text, right_text = f"≤ {threshold_text}", f"> {threshold_text}"
    if missing_go_left:
        return left_text + _MISSING_MARKER, right_text
    return left_text, right_text + _MISSING_MARKER


def _format_category_branches(
    conditions: SplitConditions, split_index: int, categories: tuple[str, ...]
) -> tuple[str, str]:
    threshold = conditions.thresholds[split_index]
    if np.isnan(threshold):
        category_indices = conditions.get_category_indices(split_index)
        listed_go_left = conditions.categories_go_left[split_index]
    else:  # a threshold on the category index
        category_indices = list(range(min(int(threshold) + 1, len(categories))))
        listed_go_left = True
    listed_indices = category_indices[:_MAX_LISTED_CATEGORIES]
    text = ", ".join(format_truncated_text(categories[index], _MAX_CATEGORY_CHARACTERS) for index in listed_indices)
    if len(category_indices) > _MAX_LISTED_CATEGORIES:
        text += f" and {len(category_indices) - _MAX_LISTED_CATEGORIES:,} more"
    return (text, "any other") if listed_go_left else ("any other", text)
