"""Write Treelite's checkpoint format, version 4.

Treelite's model builder needs three calls per node, which is slow. So it builds only placeholder trees of one leaf,
whose arrays are then replaced through the field accessor API. In those arrays, all splits precede all leaves.
"""

import json
from typing import BinaryIO

import numpy as np
import treelite
from numpy.typing import ArrayLike, DTypeLike
from treelite import model_builder

from daskforest.core.dtypes import Array
from daskforest.export.columns import build_export_metadata
from daskforest.export.trees import ExportTree, check_export_memory
from daskforest.model.metadata import TreeMetadata
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.runtime.resources import Resources

# Values of Treelite's enums TreeNodeType and Operator.
_LEAF_NODE = 0
_NUMERICAL_TEST_NODE = 1
_CATEGORICAL_TEST_NODE = 2
_NO_OPERATOR = 0
_LESS_THAN = 2
_LESS_OR_EQUAL = 3

_ALL_OUTPUTS = -1  # the target or class index of a tree that predicts all of them
_NODE_BYTES = 80
_MODEL_COPIES = 3  # the model, and its serialized bytes in the library and in Python


def write_model(model: TreeEnsemble, file: BinaryIO, resources: Resources) -> None:
    """Build the whole Treelite model in memory and write it. Raise ResourceError if it would exceed `resources`."""
    n_leaf_outputs, _ = model.metadata.leaf_format
    model_bytes = model.n_leaves * (2 * _NODE_BYTES + 8 * n_leaf_outputs)  # a split, a leaf and its float64 values
    check_export_memory(model, _MODEL_COPIES * model_bytes, resources, "Treelite")
    treelite_model = _build_placeholder_model(model.metadata, len(model))
    for tree_index in range(len(model)):
        accessor = treelite_model.get_tree_accessor(tree_index)
        for name, values in _build_tree_fields(ExportTree.from_model(model, tree_index), n_leaf_outputs).items():
            accessor.set_field(name, values)
    file.write(treelite_model.serialize_bytes())


def _select_task_and_postprocessor(metadata: TreeMetadata) -> tuple[str, str]:
    """Return Treelite's task type, and the name of the function that converts summed leaf values to predictions."""
    is_additive = metadata.params.is_additive
    if metadata.params.is_regression:
        return "kRegressor", "identity"
    if metadata.n_outputs == 1:  # the boosted score of a single class stays 0, and exp(0) is its probability
        return "kRegressor", "exponential" if is_additive else "identity"
    if not is_additive:
        return "kMultiClf", "identity_multiclass"
    if metadata.n_raw_outputs == 1:
        return "kBinaryClf", "sigmoid"
    return "kMultiClf", "softmax"


def _build_placeholder_model(metadata: TreeMetadata, n_trees: int) -> treelite.Model:
    """Return a model with its final header, and `n_trees` trees of one leaf each."""
    n_leaf_outputs, _ = metadata.leaf_format
    task_type, postprocessor = _select_task_and_postprocessor(metadata)
    n_targets = metadata.n_raw_outputs if metadata.params.is_regression else 1
    n_classes = 1 if metadata.params.is_regression else metadata.n_raw_outputs
    if metadata.params.is_additive:
        leaf_vector_shape = (1, 1)
        target_indices = [0] * n_trees
        class_indices = [metadata.get_leaf_value_mode(tree_index) for tree_index in range(n_trees)]
    else:
        leaf_vector_shape = (n_targets, n_classes)
        target_indices = [_ALL_OUTPUTS if n_targets > 1 else 0] * n_trees
        class_indices = [_ALL_OUTPUTS if n_classes > 1 else 0] * n_trees

    builder = model_builder.ModelBuilder(
        threshold_type="float64",
        leaf_output_type="float64",
        metadata=model_builder.Metadata(
            num_feature=metadata.schema.n_columns,
            task_type=task_type,
            average_tree_output=not metadata.params.is_additive,
            num_target=n_targets,
            num_class=[n_classes] * n_targets,
            leaf_vector_shape=leaf_vector_shape,
        ),
        tree_annotation=model_builder.TreeAnnotation(n_trees, target_indices, class_indices),
        postprocessor=model_builder.PostProcessorFunc(postprocessor),
        base_scores=metadata.output_offsets.tolist(),
    )
    for _ in range(n_trees):
        builder.start_tree()
        builder.start_node(0)
        builder.leaf([0.0] * n_leaf_outputs if n_leaf_outputs > 1 else 0.0)
        builder.end_node()
        builder.end_tree()
    treelite_model = builder.commit()
    treelite_model.get_header_accessor().set_field("attributes", json.dumps(build_export_metadata(metadata)))
    return treelite_model


def _build_tree_fields(tree: ExportTree, n_leaf_outputs: int) -> dict[str, Array]:
    """Return the arrays of one tree, by Treelite's field names."""
    conditions = tree.split_conditions
    n_nodes = tree.n_splits + tree.n_leaves
    left_children, right_children = np.where(tree.children < 0, tree.n_splits + ~tree.children, tree.children)
    is_set_split = np.isnan(conditions.thresholds)
    split_types = np.where(is_set_split, _CATEGORICAL_TEST_NODE, _NUMERICAL_TEST_NODE)
    operators = np.select([is_set_split, conditions.is_strict], [_NO_OPERATOR, _LESS_THAN], _LESS_OR_EQUAL)
    n_category_indices = len(conditions.category_indices)

    # A leaf has either a scalar value or a vector.
    leaf_values = tree.to_dense_leaf_values(n_leaf_outputs)
    has_leaf_vectors = n_leaf_outputs > 1
    leaf_vector_length = n_leaf_outputs if has_leaf_vectors else 0
    leaf_vector_offsets = np.arange(tree.n_leaves + 1) * leaf_vector_length

    def build_node_array(dtype: DTypeLike, values_by_split: ArrayLike, values_by_leaf: ArrayLike) -> Array:
        array = np.empty(n_nodes, dtype)
        array[: tree.n_splits] = values_by_split
        array[tree.n_splits :] = values_by_leaf
        return array

    return {
        "num_nodes": np.array([n_nodes], np.int32),
        "has_categorical_split": np.array([is_set_split.any()], np.uint8),
        "node_type": build_node_array(np.int8, split_types, _LEAF_NODE),
        "cleft": build_node_array(np.int32, left_children, -1),
        "cright": build_node_array(np.int32, right_children, -1),
        "split_index": build_node_array(np.int32, conditions.columns, -1),
        "default_left": build_node_array(np.uint8, conditions.missing_go_left, 0),
        "threshold": build_node_array(np.float64, np.where(is_set_split, 0.0, conditions.thresholds), 0.0),
        "cmp": build_node_array(np.int8, operators, _NO_OPERATOR),
        "category_list_right_child": build_node_array(np.uint8, is_set_split & ~conditions.categories_go_left, 0),
        "category_list": conditions.category_indices.astype(np.uint32),
        "category_list_begin": build_node_array(np.uint64, conditions.category_offsets[:-1], n_category_indices),
        "category_list_end": build_node_array(np.uint64, conditions.category_offsets[1:], n_category_indices),
        "leaf_value": build_node_array(np.float64, 0.0, 0.0 if has_leaf_vectors else leaf_values[:, 0]),
        "leaf_vector": leaf_values.reshape(-1) if has_leaf_vectors else np.empty(0),
        "leaf_vector_begin": build_node_array(np.uint64, 0, leaf_vector_offsets[:-1]),
        "leaf_vector_end": build_node_array(np.uint64, 0, leaf_vector_offsets[1:]),
        "sum_hess": build_node_array(np.float64, tree.sum_over_subtrees(tree.leaf_weights), tree.leaf_weights),
        "sum_hess_present": build_node_array(np.uint8, 1, 1),
    }
