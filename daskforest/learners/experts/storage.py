"""Saving and loading local experts. docs/experts.md describes the layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.params import TaskType
from daskforest.core.schema import ColumnType, Schema
from daskforest.learners.experts.array_codec import (
    check_consistency,
    read_checked_array,
    read_external_estimators,
    read_tree_ensembles,
    write_external_estimators,
    write_flat_arrays,
    write_tree_ensembles,
)
from daskforest.learners.experts.codec import decode_expert_params
from daskforest.learners.experts.expert import CONSTANT_EXPERT_INDEX, Expert
from daskforest.learners.experts.external_estimators import find_untrusted_types
from daskforest.learners.experts.feature_encoder import FeatureEncoder
from daskforest.learners.experts.mixture import ExpertMixture, StackingModel
from daskforest.learners.experts.output_scaling import count_outputs
from daskforest.learners.experts.params import ExpertParams, LinearExpertParams
from daskforest.learners.experts.regions import DistanceSpace, RegionPartition
from daskforest.learners.forest.learner import DECISION_TREE
from daskforest.model.artifacts import TrainingArtifacts
from daskforest.model.codec import decode_metadata
from daskforest.model.storage import read_row_hashes, write_metadata
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.tree_params import TreeParams
from daskforest.runtime.resources import Resources, plan_within_budget
from daskforest.store.blocks import find_numeric_features
from daskforest.store.container import ContainerReader, StagedWrite
from daskforest.store.manifest import ManifestSection

_LOADED_SHARE = 0.8  # of the budget, at most


def write_expert_mixture(draft: StagedWrite, ensemble: ExpertMixture) -> None:
    external_estimators = ensemble.expert_params.external_estimators
    write_metadata(draft, ensemble.metadata, ensemble.artifacts)
    draft.manifest["loaded_bytes"] = ensemble.__sizeof__()
    write_flat_arrays(draft, ensemble.arrays)
    if draft.embedded_objects is None:
        find_untrusted_types(external_estimators)
    write_external_estimators(draft, "candidate_skops", external_estimators)
    if ensemble.regions.tree is not None:
        write_tree_ensembles(draft, "partition", [ensemble.regions.tree])
    write_experts(draft, ensemble.experts, ensemble.regions.feature_encoder)


def write_experts(draft: StagedWrite, experts: Sequence[Expert], design: FeatureEncoder) -> None:
    outputs, columns = (np.zeros((len(experts), size), np.uint8) for size in (len(experts[0].mean), design.n_columns))
    linear, forests, outside = [np.empty((0, design.n_columns + 1))], list[TreeEnsemble](), list[Any]()
    for index, expert in enumerate(experts):
        outputs[index, expert.output_indices] = columns[index, expert.column_indices] = 1
        if isinstance(expert.model, TreeEnsemble):
            forests.append(expert.model)
        elif expert.model is not None:
            (linear if isinstance(expert.model, np.ndarray) else outside).append(expert.model)
    arrays = {
        "facts": np.array([(own.n_rows, own.candidate_index, own.model_bytes) for own in experts], np.int64),
        "means": np.array([own.mean for own in experts]),
        "bounds": np.array([own.prediction_bounds for own in experts]),
        "losses": np.array([own.cv_losses for own in experts]),
        "outputs": outputs,
        "columns": columns,
        "coefficients": np.concatenate(linear),
    }
    write_flat_arrays(draft, {f"expert_{name}": array for name, array in arrays.items()})
    write_tree_ensembles(draft, "expert", forests)
    write_external_estimators(draft, "expert_skops", outside)


def read_expert_mixture(
    reader: ContainerReader, resources: Resources | None, trusted: Sequence[str] | None
) -> ExpertMixture:
    """Read and check the whole model. If `trusted` is None, outside estimators stay sealed, and cannot predict."""
    manifest = ManifestSection(reader.manifest)
    with reader.translate_read_errors("its manifest"):
        if resources is not None:
            needed = int(manifest.get_value("loaded_bytes", int) / _LOADED_SHARE)
            plan_within_budget(lambda own: needed <= own.budget_bytes or None, resources, "using this model's experts")
        schema = reader.read_schema()
        settings = decode_expert_params(manifest, read_external_estimators(reader, "candidate_skops", trusted))
        metadata = decode_metadata(manifest, schema, settings)
        check_consistency((schema.target.classes is None) == (settings.task == "regression"))
    with reader.translate_read_errors("its regions"):
        regions = _get_regions(reader, _get_design(reader, schema), settings.task)
        starts = read_checked_array(reader, "region_experts", np.int64, len(regions) + 1)
    with reader.translate_read_errors("its experts"):
        experts = read_experts(reader, regions.feature_encoder, settings, trusted)
        check_consistency(starts[0] == 0 and starts[-1] == len(experts) and np.diff(starts).min() > 0)
    notes = TrainingArtifacts(row_hashes=read_row_hashes(reader, metadata.n_rows))
    ensemble = ExpertMixture(metadata, regions, starts, experts, artifacts=notes)
    with reader.translate_read_errors("its stack"):
        if settings.gate == "stack":
            neighbours = read_checked_array(
                reader, "stack_neighbours", np.int64, len(regions), ensemble.n_gated_regions
            )
            check_consistency(_is_within(neighbours, len(regions)))
            ensemble.stacking_model = StackingModel(
                neighbours,
                read_checked_array(reader, "stack_weights", float, len(regions), ensemble.n_gated_regions + 1),
            )
    return ensemble


def _is_within(indices: Array, size: Any) -> bool:
    return bool(((indices >= 0) & (indices < size)).all())


def _get_design(reader: ContainerReader, schema: Schema) -> FeatureEncoder:
    n_numbers = len(find_numeric_features(schema))
    centers, factors = (
        read_checked_array(reader, f"design_{name}", float, n_numbers) for name in ("centers", "factors")
    )
    gappy, levels = (
        read_checked_array(reader, "design_gappy", np.int64, None),
        read_checked_array(reader, "design_levels", np.int64, None, 2),
    )
    features, codes = levels.T
    check_consistency(
        _is_within(gappy, n_numbers) and _is_within(features, schema.n_features) and n_numbers + len(levels)
    )
    check_consistency(
        _is_within(codes, schema.n_bins[features])
        and (schema.column_types[schema.feature_columns[features]] == ColumnType.CATEGORY).all()
    )
    return FeatureEncoder(schema, centers, factors, gappy, levels)


def _get_regions(reader: ContainerReader, design: FeatureEncoder, task: TaskType) -> RegionPartition:
    columns = read_checked_array(reader, "space_columns", np.int64, None)
    factors = read_checked_array(reader, "space_factors", float, len(columns))
    space = DistanceSpace(
        columns, factors, read_checked_array(reader, "space_projection", float, None, design.n_columns + 1)
    )
    centers = read_checked_array(reader, "region_centers", np.float32, None, space.n_dimensions)
    has_tree = "partition_forests" in reader.manifest["arrays"]
    tree = (
        next(read_tree_ensembles(reader, "partition", design.schema, [DECISION_TREE.create_params(task, {})]))
        if has_tree
        else None
    )
    check_consistency(_is_within(columns, design.n_columns) and len(columns) <= design.n_columns and len(centers))
    check_consistency(tree is None or (len(tree), tree.n_leaves) == (1, len(centers)))
    return RegionPartition(design, space, centers, tree)


def read_experts(
    reader: ContainerReader, design: FeatureEncoder, settings: ExpertParams, trusted: Sequence[str] | None
) -> list[Expert]:
    facts = read_checked_array(reader, "expert_facts", np.int64, None, 3)
    n_outputs, candidates = count_outputs(design.schema), settings.candidates
    means = read_checked_array(reader, "expert_means", float, len(facts), n_outputs)
    bounds = read_checked_array(reader, "expert_bounds", float, len(facts), 2, n_outputs)
    losses = read_checked_array(reader, "expert_losses", float, len(facts), len(candidates))
    outputs = read_checked_array(reader, "expert_outputs", np.uint8, len(facts), n_outputs)
    columns = read_checked_array(reader, "expert_columns", np.uint8, len(facts), design.n_columns)
    coefficients = read_checked_array(reader, "expert_coefficients", float, None, design.n_columns + 1)
    check_consistency(_is_within(facts[:, 1] - CONSTANT_EXPERT_INDEX, len(candidates) + 1))
    growths = [
        candidates[own]
        for own in facts[:, 1]
        if own != CONSTANT_EXPERT_INDEX and isinstance(candidates[own], TreeParams)
    ]
    forests = read_tree_ensembles(reader, "expert", design.schema, growths)
    experts, sealed = [], read_external_estimators(reader, "expert_skops", trusted)
    for index, (n_rows, choice, n_bytes) in enumerate(facts.tolist()):
        own = np.flatnonzero(outputs[index])
        model: Any = None
        if choice != CONSTANT_EXPERT_INDEX and isinstance(candidates[choice], LinearExpertParams):
            model, coefficients = coefficients[: len(own)], coefficients[len(own) :]
            check_consistency(len(model) == len(own))
        elif choice != CONSTANT_EXPERT_INDEX and isinstance(candidates[choice], TreeParams):
            model = next(forests)
            check_consistency(model.metadata.n_outputs == len(own))
        elif choice != CONSTANT_EXPERT_INDEX:
            model = next(sealed)
        kept = np.flatnonzero(columns[index])
        experts.append(Expert(n_rows, means[index], bounds[index], own, kept, losses[index], choice, model, n_bytes))
    return experts
