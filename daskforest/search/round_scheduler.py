"""The rounds of a search on one binned table: grow trees, score the groups, prune, and repeat with more trees.

`search.grid` defines candidates, groups, families and cohorts.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

from daskforest.engine.context import TreeContext
from daskforest.metrics.folds import ValidationScore
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.runtime.memory import release_freed_memory
from daskforest.runtime.runner import Runner
from daskforest.search import pruning
from daskforest.search.candidate_trainer import CandidateTrainer
from daskforest.search.evaluation import EvaluationRequest, evaluate_candidate_groups
from daskforest.search.grid import CandidateGroup, TreeReference, split_into_cohorts
from daskforest.search.results import SearchResults
from daskforest.search.validation import ValidationSet
from daskforest.store.blocks import BinnedTable

logger = logging.getLogger(__name__)


class RoundScheduler:
    """Decides which groups to train and score next, and records the outcomes in `results`."""

    def __init__(
        self,
        table: BinnedTable,
        trainer: CandidateTrainer,
        validation: ValidationSet,
        results: SearchResults,
        tolerance: float | None,
        scoring_runner: Runner,
    ) -> None:
        """If `tolerance` is None, nothing is pruned."""
        self._table = table
        self._trainer = trainer
        self._validation = validation
        self._results = results
        self._tolerance = tolerance
        self._scoring_runner = scoring_runner
        self._first_pruning_size = pruning.MIN_TREES_FOR_PRUNING
        if validation.is_out_of_bag:
            self._first_pruning_size *= pruning.TREES_PER_OOB_PREDICTION
        self._best_trees: list[TreeReference] = []

    def run_rounds(self, groups: list[CandidateGroup]) -> None:
        """Score or prune every candidate of `groups`."""
        if groups[0].first_candidate.learner_params.is_additive:
            # A low learning rate trails at first and can still be the best, so nothing is pruned.
            for group in groups:
                self._run_additive_group(group)
        elif self._tolerance is None:
            # No round compares the cohorts, so only one cohort's trees need to exist at a time.
            for cohort in split_into_cohorts(groups):
                self._run_independent_groups(cohort, None)
        else:
            self._run_independent_groups(groups, self._first_pruning_size)

    def _run_additive_group(self, group: CandidateGroup) -> None:
        candidate = group.first_candidate
        transform = self._trainer.get_feature_transform(candidate, candidate.learner_params)
        ensemble = self._trainer.train_additive_group(group, transform)
        context = TreeContext(transform.tree_schema, self._table.n_rows, candidate.learner_params, candidate.seed)
        accumulator = self._results.create_accumulator(ensemble.metadata, self._validation.max_weight)
        scores_by_n_trees: dict[int, float] = {}  # after early stopping, several sizes have the same trees
        for size in sorted(group.pending_indices_by_size):
            n_trees = min(size * ensemble.metadata.trees_per_round, len(ensemble))
            if n_trees not in scores_by_n_trees:
                trees = [(ensemble, index) for index in range(n_trees)]
                request = EvaluationRequest(
                    [trees], ensemble.metadata, [0] * n_trees, accumulator, include_half_ensembles=False
                )
                scores = evaluate_candidate_groups(request, context, transform, self._validation, self._scoring_runner)
                scores_by_n_trees[n_trees] = next(scores).score
            self._record_score(group, scores_by_n_trees[n_trees], size)
        n_scored = sum(not math.isnan(trial.score) for trial in self._results.trials)
        logger.info("%d of %d candidates are scored", n_scored, len(self._results.trials))

    def _run_independent_groups(self, groups: list[CandidateGroup], first_pruning_size: int | None) -> None:
        max_trees_by_cohort = {
            cohort[0].cohort_key: max(group.max_pending_size for group in cohort)
            for cohort in split_into_cohorts(groups)
        }
        sizes = {size for group in groups for size in group.pending_indices_by_size}
        for n_trees in pruning.plan_rounds(sizes, first_pruning_size):
            prunable_scores = self._score_round(groups, n_trees, max_trees_by_cohort)
            self._prune_groups(prunable_scores, n_trees)
            for group in groups:
                if not group.pending_indices_by_size:
                    group.trees = []
            groups = [group for group in groups if group.pending_indices_by_size]
            release_freed_memory()
            if prunable_scores:
                n_pending = sum(len(group.pending_indices) for group in groups)
                logger.info("After %d trees: %d of %d candidates remain", n_trees, n_pending, len(self._results.trials))

    def _score_round(
        self, groups: list[CandidateGroup], n_trees: int, max_trees_by_cohort: dict[str, int]
    ) -> dict[CandidateGroup, ValidationScore]:
        """Record the scores at `n_trees`, and return those of the groups that take part in pruning."""
        prunable_scores = {}
        is_last_round = all(group.max_pending_size <= n_trees for group in groups)
        for cohort in split_into_cohorts(groups):
            is_prunable = not is_last_round and self._can_prune(cohort[0], n_trees)
            if not is_prunable and not any(n_trees in group.pending_indices_by_size for group in cohort):
                continue
            max_trees = max_trees_by_cohort[cohort[0].cohort_key]
            for group, score in self._extend_and_score(cohort, n_trees, max_trees, is_prunable):
                self._record_score(group, score.score, n_trees)
                if is_prunable:
                    prunable_scores[group] = score
        return prunable_scores

    def _can_prune(self, group: CandidateGroup, n_trees: int) -> bool:
        if self._tolerance is None or n_trees < self._first_pruning_size:
            return False
        params = group.first_candidate.learner_params
        return not params.n_rotations or params.get_rotation_index(n_trees) >= pruning.MIN_TREES_FOR_PRUNING

    def _extend_and_score(
        self, cohort: list[CandidateGroup], n_trees: int, max_trees: int, is_prunable: bool
    ) -> Iterator[tuple[CandidateGroup, ValidationScore]]:
        """Score all groups with their half ensembles if `is_prunable`, and otherwise those with a size of `n_trees`."""
        candidate = cohort[0].first_candidate
        params = replace(candidate.learner_params, n_estimators=max_trees)
        transform = self._trainer.get_feature_transform(candidate, params)
        self._trainer.extend_groups(cohort, n_trees, max_trees, transform)

        groups = [group for group in cohort if is_prunable or n_trees in group.pending_indices_by_size]
        context = TreeContext(transform.tree_schema, self._table.n_rows, params, candidate.seed)
        # The trees' metadata differs from the context's, since a holdout changes the fixed-point scale of their sums.
        first_ensemble, _ = groups[0].trees[0]
        metadata = transform.build_model_metadata(first_ensemble.metadata)
        request = EvaluationRequest(
            trees_by_group=[group.trees for group in groups],
            metadata=metadata,
            bootstrap_keys=[context.derive_tree_seeds(tree, self._table).bootstrap_key for tree in range(n_trees)],
            empty_accumulator=self._results.create_accumulator(metadata, self._validation.max_weight),
            include_half_ensembles=is_prunable,
        )
        scores = evaluate_candidate_groups(request, context, transform, self._validation, self._scoring_runner)
        return zip(groups, scores, strict=True)

    def _record_score(self, group: CandidateGroup, score: float, size: int) -> None:
        for index in group.pending_indices:
            self._results.trials[index].score_history[size] = score
        finished_indices = group.pending_indices_by_size.pop(size, None)
        if not finished_indices:
            return
        for index in finished_indices:
            self._results.record_score(index, score)
        group.max_scored_size = size
        if self._results.current_best_index in finished_indices and self._validation.holdout is None:
            self._best_trees = list(group.trees)

    def _prune_groups(self, scores: dict[CandidateGroup, ValidationScore], n_trees: int) -> None:
        if not scores or self._tolerance is None:
            return
        min_magnitude = min(abs(score.score) for score in scores.values())
        unit = self._results.metric.compute_tolerance_unit(min_magnitude)
        if unit:  # scaling the scores instead of the tolerance keeps their variances within the range of float64
            scores = {
                group: score._replace(jackknife_scores=score.jackknife_scores / unit) for group, score in scores.items()
            }
        for group, reason in pruning.select_pruned(scores, n_trees, self._tolerance).items():
            for index in group.pending_indices:
                self._results.trials[index].drop_reason = reason
            group.pending_indices_by_size = {}

    def take_best_ensemble(self) -> TreeEnsemble | None:
        """Return a copy of the best candidate's trees, and release the originals.

        Return None unless they are independent trees that were grown on all rows of this table.
        """
        trees = self._best_trees
        self._best_trees = []
        if not trees:
            return None
        first_ensemble, _ = trees[0]
        fragments = (ensemble.iter_fragments(index) for ensemble, index in trees)
        return self._trainer.collect_trees(first_ensemble.metadata, fragments)
