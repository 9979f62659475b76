"""Tree experts: train a built-in tree learner on one bucket, in the calling thread.

The result is reduced to what prediction needs, which is its trees and its `OutputScaling`. All tree experts of a model
share the bin edges of one schema.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskforest.core.batch import Batch
from daskforest.core.dtypes import Array, Tree
from daskforest.core.schema import Schema, TargetSchema
from daskforest.engine.learner import TrainingContext
from daskforest.engine.model_sink import train_without_checkpoint
from daskforest.engine.plan import TreePlan
from daskforest.ingestion.table_shape import TableShape
from daskforest.ingestion.target_profile import TargetSums
from daskforest.learners.experts.params import TREE_LEARNERS
from daskforest.model.metadata import TreeMetadata
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.tree_params import TreeParams
from daskforest.runtime.resources import Resources
from daskforest.runtime.runner import Runner
from daskforest.store.blocks import Block, InMemoryTable, RawBlock

# The budget is effectively unlimited, because the plan of the whole run already includes this memory.
_SINGLE_THREAD_RESOURCES = Resources(n_threads=1, budget_bytes=2**50)


class OutputScaling(NamedTuple):
    """The metadata that converts the fixed-point leaf values of an ensemble to predictions."""

    n_outputs: int
    scale_bits: int
    offsets: Array  # float64[n_outputs]; boosting on two classes uses only the first


def plan_expert_trees(schema: Schema, n_rows: int, params: TreeParams) -> TreePlan:
    """Return the in-memory, single-threaded plan for one tree expert with `n_rows`."""
    shape = TableShape.from_schema(schema, n_rows, None, params)
    return TREE_LEARNERS[params.learner].plan_for_shape(shape, params, _SINGLE_THREAD_RESOURCES, math.inf, True)


def train_expert_trees(schema: Schema, rows: RawBlock, params: TreeParams, seed: int) -> TreeEnsemble:
    """Train an ensemble on `rows`. A classifier has an output only for each class in `rows`, in ascending order."""
    table = _build_table(schema, rows, params.is_regression)
    runner = Runner(_SINGLE_THREAD_RESOURCES, _SINGLE_THREAD_RESOURCES)
    plan = plan_expert_trees(table.schema, table.n_rows, params)
    trainer = TREE_LEARNERS[params.learner].create_trainer(TrainingContext(table, params, seed, runner), plan)
    ensemble = train_without_checkpoint(trainer, plan.model_budget_bytes, runner)
    assert isinstance(ensemble, TreeEnsemble)
    return rebind_schema(ensemble, schema)


def _build_table(schema: Schema, rows: RawBlock, is_regression: bool) -> InMemoryTable:
    """Return `rows` as a table whose target and weight statistics are computed from these rows alone."""
    if is_regression:
        medians = np.quantile(rows.target, 0.5, axis=0, method="lower")
        target_schema = TargetSchema(None, None, tuple(medians))
        target_columns = rows.target.T
    else:
        target_schema = TargetSchema(None, np.flatnonzero(np.bincount(rows.target)), None)
        target_columns = rows.target[None]
    schema = replace(schema, target=target_schema)
    target_sums = TargetSums(schema)
    batch = Batch(rows.X_binned, {}, {}, [pa.array(column) for column in target_columns], rows.weights_or_none, [])
    encoded_target = target_sums.encode_targets(batch)
    return InMemoryTable(target_sums.complete_schema(schema), Block(rows.X_binned, encoded_target, rows.weights))


def get_output_scaling(ensemble: TreeEnsemble) -> OutputScaling:
    metadata = ensemble.metadata
    offsets = np.resize(metadata.output_offsets, metadata.n_outputs)
    return OutputScaling(metadata.n_outputs, metadata.scale_bits, offsets)


def build_expert_ensemble(
    schema: Schema, params: TreeParams, scaling: OutputScaling, trees: Tree, tree_offsets: Array
) -> TreeEnsemble:
    """Return an ensemble that shares the bin edges of `schema`, and has only the metadata that prediction needs."""
    if params.is_regression:
        target_schema = TargetSchema(None, None, (0.0,) * scaling.n_outputs)
    else:
        target_schema = TargetSchema(None, np.arange(scaling.n_outputs), None)
    metadata = TreeMetadata(replace(schema, target=target_schema), params, 0, 0, scaling.scale_bits, 0)
    baseline = tuple(scaling.offsets[: metadata.n_raw_outputs].tolist())
    return TreeEnsemble(replace(metadata, baseline=baseline), trees, tree_offsets)


def rebind_schema(ensemble: TreeEnsemble, schema: Schema) -> TreeEnsemble:
    """Return `ensemble` with the bin edges of `schema`, to free the copy that it has if it came from a worker."""
    scaling = get_output_scaling(ensemble)
    return build_expert_ensemble(schema, ensemble.metadata.params, scaling, ensemble.trees, ensemble.tree_offsets)
