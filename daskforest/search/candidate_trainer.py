"""Growing the candidates' trees, each only once, and keeping them within a memory budget.

Independent trees are grown in *increments*. An increment becomes one `TreeEnsemble` that holds trees of all the
families of a cohort, and it is the unit that a checkpoint saves. The groups refer to its trees by index.

`search.grid` defines candidates, groups, families and cohorts.
"""

import logging
import math
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol, runtime_checkable

from daskforest.api.models import load_model, open_model, save_model
from daskforest.core.errors import StoreError
from daskforest.core.filesystem import get_free_disk_bytes, path_exists, remove_path
from daskforest.core.paths import Location
from daskforest.engine.checkpoint import ResultCache, is_worth_saving
from daskforest.engine.context import TreeContext
from daskforest.engine.feature_transform import FeatureTransform, FeatureTransformFactory
from daskforest.engine.holdout import Holdout
from daskforest.engine.learner import TrainingContext, TreeSink
from daskforest.engine.plan import TreePlan
from daskforest.engine.tree_learner import TreeTrainer
from daskforest.ingestion.training_data import TrainingData
from daskforest.model.codec import encode_metadata, encode_tree_scales
from daskforest.model.collector import TreeCollector
from daskforest.model.metadata import TreeMetadata
from daskforest.model.storage import MAX_LOADED_BUDGET_FRACTION
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.tree_params import TreeParams
from daskforest.model.trees import TreeFragments
from daskforest.model.truncation import iter_truncated_fragments
from daskforest.runtime.runner import Runner
from daskforest.search.grid import CandidateGroup, SearchCandidate, get_searchable_learner, split_into_families
from daskforest.store.blocks import BinnedTable
from daskforest.store.container import compute_json_digest

logger = logging.getLogger(__name__)

_INCREMENT_TREE_ROWS = 2**27  # trees times rows: about half a minute of work, which a killed search can lose
_MIN_INCREMENT_TREES = 32  # so that they share level passes
_MIN_INCREMENT_TREES_PER_THREAD = 4

_TreeProducer = Callable[[TreeSink], None]


@runtime_checkable
class IndependentTreeTrainer(Protocol):
    """What the search requires of a learner's `trainer_type`, beyond `TreeTrainer`, unless the learner is additive."""

    def grow_requested_trees(self, requests: Sequence[tuple[int, int]], sink: TreeSink, /) -> None:
        """Add one tree to `sink` for each request, in order.

        A request is the tree's index in its ensemble, and that ensemble's index in `TreeContext.variants`. A tree must
        not depend on the other requests, and its top levels must not depend on `max_depth`.
        """


class CandidateModel(NamedTuple):
    """What the planner needs to know of a model that the search grows."""

    params: TreeParams
    max_bins: int | None


def plan_candidate_training(
    data: TrainingData | BinnedTable, models: Sequence[CandidateModel], n_trees: int, has_holdout: bool, runner: Runner
) -> TreePlan:
    """Return the plan of whichever of `models` needs the most memory.

    `n_trees` independent trees are grown at a time. Additive models ignore it, as they are trained one by one.
    """
    free_disk_bytes = get_free_disk_bytes(runner.scratch_root)
    plans = []
    for params, max_bins in models:
        learner = get_searchable_learner(params.learner)
        shape = learner.compute_shape(data, params, max_bins, runner)
        shape = shape._replace(is_weighted=shape.is_weighted or has_holdout)
        if not params.is_additive:
            params = params.with_n_estimators(max(n_trees, params.n_rotations or 0))
        plans.append(learner.plan_for_shape(shape, params, runner.resources, free_disk_bytes, False))
    return min(
        plans, key=lambda plan: (plan.in_memory, plan.storage_location == "memory", plan.local_rows, -plan.tree_bytes)
    )


class CandidateTrainer:
    """Trains candidates on one binned table. Held-out rows have the weight 0."""

    def __init__(
        self,
        table: BinnedTable,
        transform_factory: FeatureTransformFactory,
        holdout: Holdout | None,
        result_cache: ResultCache | None,
        budget_bytes: int,
        runner: Runner,
    ) -> None:
        """`runner` must leave `budget_bytes` free. Trees beyond that go to the scratch directory."""
        self.n_trees_grown = 0  # excluding truncated trees and those restored from `result_cache`
        self._table = table
        self._transform_factory = transform_factory
        self._holdout = holdout
        self._result_cache = result_cache
        self._budget_bytes = budget_bytes
        self._runner = runner
        self._transforms: dict[tuple[int | None, ...], FeatureTransform] = {}
        self._live_ensembles: weakref.WeakSet[TreeEnsemble] = weakref.WeakSet()

    def _compute_available_bytes(self) -> int:
        transform_bytes = sum(transform.n_bytes for transform in self._transforms.values())
        ensemble_bytes = sum(ensemble.__sizeof__() for ensemble in self._live_ensembles)
        return self._budget_bytes - transform_bytes - ensemble_bytes

    def get_feature_transform(self, candidate: SearchCandidate, params: TreeParams) -> FeatureTransform:
        """Return the transform for the candidate's bins and seed, and the rotations of `params`.

        It is cached if it takes less than half of the available memory.
        """
        max_bins = candidate.binning.max_bins
        key = (max_bins, candidate.seed, params.effective_n_rotations) if params.has_rotations else (max_bins,)
        transform = self._transforms.get(key)
        if transform is None:
            transform = self._transform_factory.create_transform(max_bins, candidate.seed, params.effective_n_rotations)
        if 2 * transform.n_bytes < self._compute_available_bytes():
            self._transforms[key] = transform
        return transform

    def extend_groups(
        self, cohort: Sequence[CandidateGroup], n_trees: int, max_trees: int, transform: FeatureTransform
    ) -> None:
        """Extend each group's `trees` to the first `n_trees` of an ensemble of `max_trees` independent trees.

        The groups must have equally many trees so far.
        """
        families = [sorted(family, key=lambda group: -group.depth_limit) for family in split_into_families(cohort)]
        deepest_groups = [family[0] for family in families]
        candidate = cohort[0].first_candidate
        models = [
            CandidateModel(
                replace(group.first_candidate.learner_params, n_estimators=max_trees), candidate.binning.max_bins
            )
            for group in deepest_groups
        ]
        tree_context = self._create_tree_context(transform, models, candidate.seed)
        n_existing_trees = len(cohort[0].trees)
        trees_per_family = math.ceil(self._count_increment_trees() / len(families))
        for start in range(n_existing_trees, n_trees, trees_per_family):
            trees = range(start, min(start + trees_per_family, n_trees))
            requests = [(tree, variant) for variant in range(len(families)) for tree in trees]
            # Consecutive trees with the same rotation share one rotated copy of the rows.
            requests.sort(key=lambda request: models[0].params.get_rotation_index(request[0]))
            trainer = self._create_trainer(models, len(requests), transform, tree_context)
            assert isinstance(trainer, IndependentTreeTrainer)
            grow_trees = partial(trainer.grow_requested_trees, requests)
            cache_inputs = [requests, candidate.binning.max_bins]
            increment = self._load_or_grow(tree_context, tree_context.metadata, cache_inputs, grow_trees)
            for index, (_, variant) in enumerate(requests):
                deepest_groups[variant].trees.append((increment, index))
        for family in families:
            self._extend_by_truncation(family, n_existing_trees, tree_context.metadata)

    def _count_increment_trees(self) -> int:
        return max(
            _MIN_INCREMENT_TREES,
            _INCREMENT_TREE_ROWS // self._table.n_rows,
            _MIN_INCREMENT_TREES_PER_THREAD * self._runner.resources.n_total_threads,
        )

    def _extend_by_truncation(self, family: list[CandidateGroup], first_tree: int, metadata: TreeMetadata) -> None:
        """Derive each group's trees from those of the next deeper group. `family` is by descending depth."""
        for deeper_group, group in pairwise(family):
            trees = (
                iter_truncated_fragments(ensemble, index, group.depth_limit)
                for ensemble, index in deeper_group.trees[first_tree:]
            )
            truncated = self.collect_trees(metadata, trees)
            group.trees += [(truncated, index) for index in range(len(truncated))]

    def train_additive_group(self, group: CandidateGroup, transform: FeatureTransform) -> TreeEnsemble:
        """Return the group's largest model. The smaller ones are prefixes of its trees."""
        candidate = group.first_candidate
        params = replace(candidate.learner_params, n_estimators=group.max_pending_size)
        models = [CandidateModel(params, candidate.binning.max_bins)]
        tree_context = self._create_tree_context(transform, models, candidate.seed)
        trainer = self._create_trainer(models, 0, transform, tree_context)
        return self._load_or_grow(
            trainer.tree_context, trainer.metadata, [candidate.binning.max_bins], trainer.grow_trees
        )

    def _create_tree_context(self, transform: FeatureTransform, models: list[CandidateModel], seed: int) -> TreeContext:
        """Return a context that has one variant for each of `models`."""
        schema = transform.tree_schema
        variants = [model.params for model in models]
        compute_weights = None
        if self._holdout is not None:
            schema = self._holdout.build_training_schema(schema)
            variants = [self._holdout.build_training_params(params) for params in variants]
            compute_weights = self._holdout.compute_training_weights
        n_rows = self._table.n_rows
        return TreeContext(
            schema, n_rows, variants[0], seed, variant_params=variants[1:], compute_block_weights=compute_weights
        )

    def _create_trainer(
        self, models: list[CandidateModel], n_trees: int, transform: FeatureTransform, tree_context: TreeContext
    ) -> TreeTrainer:
        params = models[0].params
        plan = plan_candidate_training(self._table, models, n_trees, self._holdout is not None, self._runner)
        context = TrainingContext(self._table, params, tree_context.metadata.seed, self._runner)
        return get_searchable_learner(params.learner).trainer_type(context, plan, transform, tree_context)

    def collect_trees(self, metadata: TreeMetadata, trees: Iterable[TreeFragments]) -> TreeEnsemble:
        """Copy `trees` into a new ensemble, which counts against the budget while it is referenced."""

        def add_trees(sink: TreeSink) -> None:
            for fragments in trees:
                sink.add_tree(fragments)

        return self._build_ensemble(metadata, add_trees)

    def _build_ensemble(self, metadata: TreeMetadata, add_trees: _TreeProducer) -> TreeEnsemble:
        n_expected_trees = metadata.params.n_estimators * metadata.trees_per_round
        with TreeCollector(n_expected_trees, self._compute_available_bytes(), self._runner) as collector:
            add_trees(collector)
            ensemble = collector.build_model(metadata)
        self._live_ensembles.add(ensemble)
        return ensemble

    def _load_or_grow(
        self,
        tree_context: TreeContext,
        metadata: TreeMetadata,
        cache_inputs: Sequence[object],
        grow_trees: _TreeProducer,
    ) -> TreeEnsemble:
        """Grow the trees, unless the result cache has them from an earlier attempt.

        `cache_inputs` are JSON values for whatever the trees depend on besides `tree_context` and the holdout.
        """
        cache = self._result_cache
        name = self._compute_cache_name(tree_context, cache_inputs)
        cached_ensemble = None if cache is None else self._load_cached_trees(cache.get_path(name))
        if cached_ensemble is not None:
            return cached_ensemble
        start_time = time.monotonic()
        ensemble = self._build_ensemble(metadata, grow_trees)
        self.n_trees_grown += len(ensemble)
        if cache is None or not is_worth_saving(start_time):
            return ensemble
        path = cache.prepare_path(name)
        save_model(path, ensemble)
        if not isinstance(ensemble, StoredTreeEnsemble):
            return ensemble
        saved_ensemble = open_model(path)  # so that the copy in the scratch directory is deleted
        assert isinstance(saved_ensemble, TreeEnsemble)
        return saved_ensemble

    def _compute_cache_name(self, tree_context: TreeContext, cache_inputs: Sequence[object]) -> str:
        variants = [
            encode_metadata(variant.metadata) | encode_tree_scales(variant.metadata)
            for variant in tree_context.variants
        ]
        holdout_key = None if self._holdout is None else self._holdout.cache_key
        return compute_json_digest([variants, *cache_inputs, holdout_key])

    def _load_cached_trees(self, path: Location) -> TreeEnsemble | None:
        """Return None if `path` does not exist. If it is damaged, delete it first."""
        if not path_exists(path):
            return None
        try:
            ensemble = load_model(path, int(self._compute_available_bytes() / MAX_LOADED_BUDGET_FRACTION))
        except StoreError:
            logger.warning("The checkpoint's trees in %s are damaged; growing them again", path)
            remove_path(path)
            return None
        assert isinstance(ensemble, TreeEnsemble)
        self._live_ensembles.add(ensemble)
        logger.info("Resuming with %d tree(s) that were already grown", len(ensemble))
        return ensemble
