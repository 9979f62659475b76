"""The learner that finds one small tree by an evolutionary search."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from daskforest.core.errors import DataError, ParameterError
from daskforest.engine.learner import Capabilities
from daskforest.engine.tree_learner import TreeLearner
from daskforest.ingestion.binning import ProfiledSource
from daskforest.ingestion.table_shape import TableShape
from daskforest.learners.evolution.params import EvolutionParams
from daskforest.learners.evolution.planner import plan_evolution
from daskforest.learners.evolution.shard_layout import select_oblique_features
from daskforest.learners.evolution.trainer import EvolutionTrainer
from daskforest.runtime.runner import Runner
from daskforest.store.binned import BinnedStore
from daskforest.store.blocks import BinnedTable, find_numeric_features


class EvolutionLearner(TreeLearner[EvolutionParams]):
    """One classification tree, optimized as a whole for accuracy and size. docs/evolved.md describes the search."""

    name = "evolved"
    title = "Evolved tree"
    plural_name = "evolved trees"
    params_type = EvolutionParams
    trainer_type = EvolutionTrainer
    parameter_defaults = MappingProxyType(
        {"bootstrap": False, "n_estimators": 1, "max_features": None, "max_leaf_nodes": 128}
    )
    capabilities = Capabilities(sparse=True, explain=True, export=True, rules=True)
    plan_for_shape = staticmethod(plan_evolution)

    def needs_raw_values(self, values: Mapping[str, Any]) -> bool:
        return values.get("tree_type") != "univariate"

    def compute_shape(
        self, data: ProfiledSource | BinnedTable, params: EvolutionParams, max_bins: int | None, runner: Runner
    ) -> TableShape:
        """Add the raw values that oblique splits read. Raise an error if `data` cannot supply them."""
        shape = super().compute_shape(data, params, max_bins, runner)
        if not len(select_oblique_features(data.schema, params)):
            return shape
        remedy = "set tree_type to univariate"
        if data.n_entries is not None:
            raise DataError(f"oblique splits need a dense table, but this table is sparse; {remedy}")
        if isinstance(data, BinnedStore) and not data.has_raw_values:
            raise ParameterError(
                f"oblique splits need raw values; ingest {data.path} again with keep_raw (--keep-raw), or {remedy}"
            )
        return shape._replace(n_raw_features=len(find_numeric_features(data.schema)))


EVOLUTION = EvolutionLearner()
