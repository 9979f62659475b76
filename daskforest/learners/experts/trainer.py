"""Train local experts: fit the regions to a sample, shuffle the rows, fit each expert, and fit the stacking gate."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError, ResourceError
from daskforest.core.params import MAX_SEED
from daskforest.engine.learner import ModelSink, Trainer, TrainingContext
from daskforest.engine.shuffle import Bucket, ShuffledRows, group_buckets_by_size
from daskforest.ingestion.binning import ProfiledSource
from daskforest.kernels.common.hashing import derive_key
from daskforest.learners.experts.buckets import (
    MAX_LINEAR_TASK_ROWS,
    BucketRouter,
    build_record_dtype,
    shuffle_into_buckets,
    unpack_bucket,
)
from daskforest.learners.experts.checkpoint import CachedExpert, ExpertCache, compute_rows_digest
from daskforest.learners.experts.expert import Expert
from daskforest.learners.experts.feature_encoder import fit_feature_encoder
from daskforest.learners.experts.fitting import ExpertFitConfig, fit_expert
from daskforest.learners.experts.mixture import ExpertMixture
from daskforest.learners.experts.params import ExpertParams, LinearExpertParams
from daskforest.learners.experts.planner import (
    MAX_EXPERT_ROWS_FACTOR,
    MEMORY_REMEDY,
    ExpertPlan,
    create_expert_fit_plan,
)
from daskforest.learners.experts.raw_scan import RawTableScan
from daskforest.learners.experts.regions import fit_regions
from daskforest.learners.experts.stacking import fit_stacking_model
from daskforest.learners.experts.thread_limits import limit_native_threads
from daskforest.learners.experts.trees import rebind_schema
from daskforest.model.artifacts import TrainingArtifacts
from daskforest.model.metadata import ModelMetadata
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.runtime.memory import format_bytes, release_freed_memory
from daskforest.runtime.resources import count_row_ranges
from daskforest.runtime.runner import Runner
from daskforest.store.binned import BinnedStore
from daskforest.store.blocks import RawBlock

logger = logging.getLogger(__name__)

# Each use of randomness derives its key from the seed and one of these.
_REGIONS_SALT = 0
_ROWS_SALT = 1
_EXPERTS_SALT = 2

_MAX_FIT_ATTEMPTS = 2


class ExpertTrainer(Trainer):
    """Trains local experts. It has no checkpoint state, because finished experts go to the context's result cache."""

    def __init__(self, context: TrainingContext[ExpertParams], plan: ExpertPlan) -> None:
        self._context = context
        self._plan = plan

    def train(self, sink: ModelSink) -> None:
        context = self._context
        plan = self._plan
        data = context.data
        params = context.params
        runner = context.runner
        assert isinstance(data, ProfiledSource | BinnedStore)

        scan = RawTableScan(data, params.task, runner)
        router, row_hashes = self._fit_router(scan)
        encoder = router.regions.feature_encoder
        expert_seed = derive_key(context.seed, _EXPERTS_SALT)
        config = ExpertFitConfig(encoder, params, expert_seed, is_single_expert=router.n_experts == 1)
        cache = None if context.result_cache is None else ExpertCache(context.result_cache, config)
        release_freed_memory()

        with shuffle_into_buckets(
            scan, router, runner, plan.bucket_location, plan.segment_bytes, plan.max_range_rows
        ) as shuffled_rows:
            max_bucket_rows = int(shuffled_rows.row_counts.max())
            fit_plan = create_expert_fit_plan(data, params, plan, max_bucket_rows, encoder.n_columns, runner.resources)
            runner = replace(runner, local_resources=replace(runner.local_resources, n_threads=fit_plan.n_threads))
            release_freed_memory()
            collector = _ExpertCollector(config, router, shuffled_rows, fit_plan.model_budget_bytes, runner, cache)
            experts = collector.fit_experts()
            metadata = ModelMetadata(encoder.schema, params, context.seed, data.n_rows, binning=context.binning)
            artifacts = TrainingArtifacts(row_hashes=row_hashes)
            mixture = ExpertMixture(metadata, router.regions, router.expert_starts, experts, artifacts=artifacts)
            if params.gate == "stack":
                mixture.stacking_model = fit_stacking_model(mixture, shuffled_rows, runner)

        try:
            sink.put_model(mixture)
        except BaseException:
            if cache is not None:  # so that a retry does not fit the last experts again
                cache.flush()
            raise

    def _fit_router(self, scan: RawTableScan) -> tuple[BucketRouter, Array]:
        """Fit the encoder and the regions to the guidance sample. Return the router and the model's `row_hashes`."""
        params = self._context.params
        seed = self._context.seed
        schema, sample, row_hashes = scan.collect_guidance_sample(self._plan.guidance_rows)
        stage = scan.runner.start_stage("Fitting regions", 1)
        n_regions = self._count_regions(sample.n_rows, schema.n_features)
        with limit_native_threads():
            encoder = fit_feature_encoder(schema, sample)
            regions = fit_regions(encoder, sample, n_regions, params, derive_key(seed, _REGIONS_SALT) & MAX_SEED)
        stage.advance(1)

        # A region that is much larger than planned gets several experts, so that each of them still fits in memory.
        planned_sample_rows = max(sample.n_rows, 1) / n_regions
        relative_sizes = np.bincount(regions.assign_regions(sample), minlength=len(regions)) / planned_sample_rows
        expert_counts = np.ceil(relative_sizes / MAX_EXPERT_ROWS_FACTOR).clip(1)
        router = BucketRouter(
            regions=regions,
            expert_starts=np.cumsum(np.insert(expert_counts, 0, 0), dtype=np.int64),
            stack_fraction=params.effective_stack_fraction,
            key=derive_key(seed, _ROWS_SALT),
            record_dtype=build_record_dtype(schema, params),
        )
        return router, row_hashes

    def _count_regions(self, n_sampled_rows: int, n_features: int) -> int:
        """Return the planned number of regions, reduced if the sample shows that some rows have weight 0."""
        plan = self._plan
        if n_sampled_rows >= plan.guidance_rows:
            return plan.n_regions
        n_weighted_rows = max(self._context.data.n_rows * n_sampled_rows // plan.guidance_rows, 1)
        region_rows = self._context.params.compute_region_rows(n_weighted_rows, n_features)
        return max(1, min(round(n_weighted_rows / region_rows), plan.n_regions))


class _ExpertFitResult(NamedTuple):
    """The result for one bucket. If it has neither an expert nor an error, the cached expert is valid."""

    rows_digest: str | None  # None if the run has no cache
    expert: Expert | None = None
    error_message: str | None = None


class _ExpertCollector:
    """Runs the tasks that fit the experts, and collects their results in order."""

    def __init__(
        self,
        config: ExpertFitConfig,
        router: BucketRouter,
        shuffled_rows: ShuffledRows,
        model_budget_bytes: int,
        runner: Runner,
        cache: ExpertCache | None,
    ) -> None:
        self._config = config
        self._expert_starts = router.expert_starts
        self._shuffled_rows = shuffled_rows
        self._row_counts: list[int] = shuffled_rows.row_counts[: router.n_experts].tolist()
        self._model_budget_bytes = model_budget_bytes
        self._runner = runner
        self._cache = cache
        self._cached_experts = {} if cache is None else cache.load_cached_experts()
        self._experts: list[Expert] = []
        self._failure_messages: list[str] = []
        self._next_expert_index = 0
        self._model_bytes = 0

    def fit_experts(self) -> list[Expert]:
        """Return all experts. Raise DataError if one fails, and ResourceError if they exceed the memory budget."""
        runner = self._runner
        stage = runner.start_stage("Fitting experts", len(self._row_counts))
        config_task = runner.broadcast_value(self._config)
        # Only linear experts are fitted so fast that several should share a task.
        is_linear = all(isinstance(candidate, LinearExpertParams) for candidate in self._config.params.candidates)
        max_task_rows = MAX_LINEAR_TASK_ROWS if is_linear else 0
        groups = group_buckets_by_size(self._row_counts, count_row_ranges(runner.count_live_threads()), max_task_rows)
        tasks = [
            self._shuffled_rows.create_task(
                _fit_experts,
                group,
                config_task,
                first_expert_index=group.start,
                cached_digests=self._get_cached_digests(group),
            )
            for group in groups
        ]

        def collect_results(results: list[_ExpertFitResult]) -> None:
            for result in results:
                self._collect_result(result)
            stage.advance(len(results))

        try:
            runner.stream_results(tasks, collect_results)
        except (ResourceError, MemoryError) as error:
            if self._model_bytes > self._model_budget_bytes:  # raised by `_add_expert`, and not caused by one region
                raise
            raise ResourceError(f"{self._describe_next_region()} failed: {str(error) or 'out of memory'}") from error
        finally:
            if self._cache is not None and len(self._experts) < len(self._row_counts):
                self._cache.flush()
        if self._failure_messages:
            message, *other_messages = self._failure_messages
            if other_messages:
                message += f" ({len(other_messages):,} more failed too)"
            raise DataError(message)
        return self._experts

    def _get_cached_digests(self, group: slice) -> set[str] | None:
        if self._cache is None:
            return None
        cached_indices = [index for index in range(group.start, group.stop) if index in self._cached_experts]
        return {self._cached_experts[index].rows_digest for index in cached_indices}

    def _describe_next_region(self) -> str:
        """Name the region of the first expert that has not been collected."""
        expert_index = min(self._next_expert_index, len(self._row_counts) - 1)
        region_index = np.searchsorted(self._expert_starts, expert_index, side="right") - 1
        return f"region {region_index} ({self._row_counts[expert_index]:,} rows)"

    def _collect_result(self, result: _ExpertFitResult) -> None:
        expert_index = self._next_expert_index
        cached_expert = self._cached_experts.pop(expert_index, None)
        if result.error_message is not None:
            message = f"{self._describe_next_region()} failed {_MAX_FIT_ATTEMPTS} times: {result.error_message}"
            if self._cache is None:  # the other regions are worth finishing only if their experts are saved
                raise DataError(message)
            self._failure_messages.append(message)
        elif result.expert is not None:
            self._add_expert(result.expert)
            if self._cache is not None:
                assert result.rows_digest is not None
                self._cache.add_expert(expert_index, CachedExpert(result.rows_digest, self._experts[-1]))
        elif cached_expert is not None:
            self._add_expert(cached_expert.expert)
        self._next_expert_index += 1

    def _add_expert(self, expert: Expert) -> None:
        if isinstance(expert.model, TreeEnsemble):
            expert = expert._replace(model=rebind_schema(expert.model, self._config.feature_encoder.schema))
        self._experts.append(expert)
        self._model_bytes += expert.n_bytes
        if self._model_bytes > self._model_budget_bytes:
            n_fitted_rows = max(sum(self._row_counts[: self._next_expert_index + 1]), 1)
            projected_bytes = self._model_bytes * sum(self._row_counts) / n_fitted_rows
            raise ResourceError(
                f"the experts will take about {format_bytes(projected_bytes)}, but only "
                f"{format_bytes(self._model_budget_bytes)} of memory is available for them; "
                f"raise {self._runner.resources.limit_name}, or {MEMORY_REMEDY}"
            )


def _fit_experts(
    buckets: Iterator[Bucket], config: ExpertFitConfig, first_expert_index: int, cached_digests: set[str] | None
) -> list[_ExpertFitResult]:
    """Fit an expert to each bucket whose digest is not in `cached_digests`, which is None if the run has no cache."""
    results = []
    with limit_native_threads():
        for expert_index, rows in enumerate(map(unpack_bucket, buckets), first_expert_index):
            rows_digest = None if cached_digests is None else compute_rows_digest(expert_index, rows)
            if cached_digests and rows_digest in cached_digests:
                results.append(_ExpertFitResult(rows_digest))
            else:
                results.append(_fit_with_retry(config, expert_index, rows, rows_digest))
    return results


def _fit_with_retry(
    config: ExpertFitConfig, expert_index: int, rows: RawBlock, rows_digest: str | None
) -> _ExpertFitResult:
    for _ in range(_MAX_FIT_ATTEMPTS):
        try:
            return _ExpertFitResult(rows_digest, fit_expert(config, expert_index, rows))
        except Exception as error:  # an external estimator can raise any exception
            logger.debug("Expert %d failed", expert_index, exc_info=True)
            error_message = " ".join(f"{type(error).__name__}: {error}".split())  # on one line
    return _ExpertFitResult(rows_digest, error_message=error_message)
