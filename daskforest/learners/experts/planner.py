"""Plan the training of local experts, as a pure function of the table's shape, the parameters and the resources.

The phases of training run one after another, so the peak memory is the maximum over them: collecting the guidance
sample, fitting the regions to it, shuffling the rows, and fitting the experts. `ExpertPlan` is created before training.
`ExpertFitPlan` is created after the shuffle, when the size of the largest bucket is known.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from daskforest.core.errors import ParameterError
from daskforest.engine.memory_budget import ALLOCATOR_OVERHEAD_FRACTION, require_plan
from daskforest.engine.plan import Plan
from daskforest.engine.shuffle import SegmentLocation
from daskforest.ingestion.binning import ProfiledSource
from daskforest.ingestion.read_planner import compute_batch_rows
from daskforest.ingestion.training_data import TrainingData
from daskforest.learners.experts.buckets import build_record_dtype
from daskforest.learners.experts.feature_encoder import count_max_encoded_columns
from daskforest.learners.experts.linear import MAX_NEWTON_COEFFICIENTS
from daskforest.learners.experts.params import ExpertCandidate, ExpertParams
from daskforest.learners.experts.trees import plan_expert_trees
from daskforest.model.tree_params import TreeParams
from daskforest.runtime.memory import format_bytes
from daskforest.runtime.resources import Resources, plan_within_budget

MAX_EXPERT_ROWS_FACTOR = 2  # a region with more than this many times `region_rows` is divided among several experts
MEMORY_REMEDY = "choose a lower region_rows or smaller experts"

_FLOAT_BYTES = 8

# The default size of the guidance sample.
_MIN_GUIDANCE_ROWS = 20_000
_GUIDANCE_ROWS_PER_REGION = 100
_MAX_GUIDANCE_VALUES = 2**22  # in its design matrix, which reduces the sample of a wide table...
_MIN_GUIDANCE_ROWS_PER_REGION = 25  # ...but not below this

# Memory that every phase needs.
_SKLEARN_IMPORT_BYTES = 40 * 10**6  # counted if the limit applies to the whole process
_BIN_EDGE_COPIES = 3
_ROUTING_BYTES_PER_THREAD = 2**21  # the design matrices with which rows are assigned to regions

# Reading.
_RAW_BYTES_PER_FEATURE = 10  # a float64 and a bin index of up to 2 bytes
_RAW_OVERHEAD_BYTES_PER_ROW = 32  # the target, the weight and row indices
_BATCH_COPIES = 4  # between decoding a batch and packing its records

# Shuffling.
_MIN_DISK_SEGMENT_BYTES = 2**20
_MAX_DISK_SEGMENT_BYTES = 2**25
_RESIDENT_SEGMENT_BYTES = 2**22  # in this process or on the workers
_SEGMENT_COPIES = 3  # unsorted, concatenated and sorted
_SEGMENT_BUDGET_DIVISOR = 2 * _SEGMENT_COPIES  # the copies may fill half of a thread's remaining memory
_INDEX_BYTES_PER_REGION = 16  # in each segment: the offsets of two buckets, and a copy of them
_WORKER_BUCKET_COPIES = 2  # the workers hold unequal amounts, and some rows are in transit
_MIN_ROW_RANGES_PER_WORKER = 4  # so that segments are distributed evenly
_IN_MEMORY_MARGIN_DIVISOR = 4  # buckets stay in this process only with a margin of a quarter of their size

# Fitting.
_REGION_SIZE_MARGIN = 1.25  # the guidance sample only estimates a region's size
_DESIGN_COPIES = 2.2  # of the design matrix, for k-means and linear experts
_EXTERNAL_DESIGN_COPIES = 3  # for PCA and external estimators
_HESSIAN_COPIES = 3  # of the square matrix that a linear solver factorizes
_FIT_BYTES_PER_OUTPUT = 48  # for each row: predictions, errors and their temporaries
_FIT_OVERHEAD_BYTES_PER_ROW = 32  # row indices, folds and weights
_BUCKET_READ_COPIES = 2  # the next bucket's records, and their unpacked fields
_HOLDOUT_SIZE_MARGIN = 2  # on `stack_fraction`
_STACKING_ERROR_COPIES = 4  # of the float64 errors of each row, neighbor and output

# The model.
_COEFFICIENT_COPIES = 2  # in the expert and in the `LinearExpertBatch`
_EXPERT_OVERHEAD_BYTES = 1000
_CLUSTER_MODEL_COPIES = 3  # the whole model is serialized and sent to the workers for stacking
_LOCAL_MODEL_MARGIN = 2  # local threads are reduced until this many times the estimated model fits

_LOCATION_DESCRIPTIONS = {"memory": "in memory", "disk": "in the work directory", "workers": "in the workers' memory"}


@dataclass(frozen=True, kw_only=True)
class ExpertPlan(Plan):
    """The plan of a local experts run."""

    # These three fields affect the model, so they never depend on the resources.
    region_rows: int
    n_regions: int
    guidance_rows: int

    bucket_location: SegmentLocation
    max_range_rows: int | None  # of one shuffle task
    segment_bytes: int
    shuffled_bytes: int  # of all records
    model_bytes: int  # an estimate
    resident_bucket_bytes: int  # of the buckets or of their index, in each process

    def describe_strategy(self) -> str:
        location = _LOCATION_DESCRIPTIONS[self.bucket_location]
        return f"about {self.n_regions:,} region(s) of {self.region_rows:,} rows, kept {location}"

    def summarize(self, resources: Resources, include_unused: bool) -> dict[str, Any]:
        fields = {"regions": self.n_regions, "region_rows": self.region_rows} if include_unused else {}
        fields["guidance_rows"] = self.guidance_rows
        fields |= super().summarize(resources, include_unused)
        return fields | {"dispersed_bytes": self.shuffled_bytes, "model_bytes": self.model_bytes}


class ExpertFitPlan(NamedTuple):
    """The plan of the phase that fits the experts."""

    n_threads: int  # in each process
    model_budget_bytes: int  # for the finished experts


class _BucketStorage(NamedTuple):
    location: SegmentLocation
    resident_bytes: int  # in each process
    segment_bytes: int


class _ExpertPlanner:
    """Holds the sizes that do not depend on the resources, and tries plans for different resources."""

    def __init__(self, data: TrainingData, params: ExpertParams) -> None:
        schema = data.schema
        self.data = data
        self.params = params
        self.max_columns = count_max_encoded_columns(schema)
        self.region_rows = params.compute_region_rows(data.n_rows, schema.n_features)
        self.n_regions = max(1, round(data.n_rows / self.region_rows))
        self.guidance_rows = min(data.n_rows, params.guidance_rows or self._compute_default_guidance_rows())
        if self.guidance_rows < self.n_regions:
            raise ParameterError(
                f"guidance_rows must be at least the number of regions ({self.n_regions:,}), not {self.guidance_rows}"
            )
        self.record_bytes = build_record_dtype(schema, params).itemsize
        self.shuffled_bytes = data.n_rows * self.record_bytes
        self.raw_row_bytes = _RAW_BYTES_PER_FEATURE * schema.n_features + _RAW_OVERHEAD_BYTES_PER_ROW
        classes = schema.target.classes if params.task == "classification" else None
        self.n_outputs = schema.target.n_targets if classes is None else len(classes)
        self.model_bytes = self.n_regions * max(map(self._estimate_expert_bytes, params.candidates))

    def try_plan(self, resources: Resources) -> ExpertPlan | None:
        """Return a plan, or None if the budget is too small."""
        data = self.data
        available_bytes = self._compute_available_bytes(resources)
        max_expert_rows = min(data.n_rows, int(_REGION_SIZE_MARGIN * MAX_EXPERT_ROWS_FACTOR * self.region_rows))
        task_bytes = self.estimate_fit_task_bytes(max_expert_rows, self.max_columns)
        n_fitting_threads = min(resources.n_threads, self.n_regions)
        fitting_bytes = n_fitting_threads * task_bytes + _count_model_copies(resources) * self.model_bytes
        storage = self._select_bucket_storage(resources, fitting_bytes)

        # Fitting can use fewer threads than `fitting_bytes` assumes, so it is checked separately.
        if self._estimate_peak_bytes(resources, storage, fitting_bytes=0) > available_bytes:
            return None
        if self.try_fit_plan(task_bytes, storage.resident_bytes, resources) is None:
            return None

        profiling_bytes = data.read_plan.memory_bytes if isinstance(data, ProfiledSource) else 0
        peak_bytes = max(self._estimate_peak_bytes(resources, storage, fitting_bytes), profiling_bytes)
        unused_budget_bytes = max(0, int((available_bytes - peak_bytes) / (1 - ALLOCATOR_OVERHEAD_FRACTION)))
        max_range_rows = None
        if storage.location == "workers":
            max_range_rows = max(1, data.n_rows // (_MIN_ROW_RANGES_PER_WORKER * resources.n_workers))
        return ExpertPlan(
            in_memory=storage.location == "memory",
            storage_location=None,
            scratch_bytes=self.shuffled_bytes if storage.location == "disk" else 0,
            region_rows=self.region_rows,
            n_regions=self.n_regions,
            guidance_rows=self.guidance_rows,
            bucket_location=storage.location,
            max_range_rows=max_range_rows,
            segment_bytes=storage.segment_bytes,
            shuffled_bytes=self.shuffled_bytes,
            model_bytes=self.model_bytes,
            resident_bucket_bytes=storage.resident_bytes,
            memory_bytes=resources.budget_bytes - unused_budget_bytes,
        )

    def try_fit_plan(self, task_bytes: int, resident_bucket_bytes: int, resources: Resources) -> ExpertFitPlan | None:
        """Return a plan for tasks that each need `task_bytes`, or None if the model would not fit beside them."""
        available_bytes = self._compute_available_bytes(resources) - resident_bucket_bytes
        n_threads = min(resources.n_threads, self.n_regions)
        if not resources.n_workers:  # the thread count of a worker cannot be reduced
            max_threads = (available_bytes - _LOCAL_MODEL_MARGIN * self.model_bytes) // task_bytes
            n_threads = max(1, min(n_threads, max_threads))
        model_budget_bytes = (available_bytes - n_threads * task_bytes) // _count_model_copies(resources)
        if model_budget_bytes < self.model_bytes:
            return None
        return ExpertFitPlan(n_threads, model_budget_bytes)

    def estimate_fit_task_bytes(self, n_rows: int, n_columns: int) -> int:
        """Estimate what a thread needs to fit one expert, or one region's stacking weights, to `n_rows`."""
        params = self.params
        n_row_copies = 1
        if len(params.candidates) > 1:  # the folds of the cross-validation
            n_row_copies += 1
        if params.collinearity is not None:  # the rows with their collinear features masked
            n_row_copies += 1
        output_bytes = _FIT_BYTES_PER_OUTPUT * self.n_outputs
        bucket_bytes = n_rows * (n_row_copies * self.record_bytes + output_bytes + _FIT_OVERHEAD_BYTES_PER_ROW)

        # These steps run one at a time.
        step_bytes = [_BUCKET_READ_COPIES * n_rows * self.record_bytes]
        for candidate in params.candidates:
            if isinstance(candidate, TreeParams):
                step_bytes.append(plan_expert_trees(self.data.schema, n_rows, candidate).memory_bytes)
        if params.requires_raw_values:
            step_bytes.append(self._estimate_linear_fit_bytes(n_rows, n_columns))
        if params.gate == "stack":
            step_bytes.append(self._estimate_stacking_bytes(n_rows))
        return bucket_bytes + max(step_bytes)

    def _estimate_linear_fit_bytes(self, n_rows: int, n_columns: int) -> int:
        hessian_size = n_columns
        if self.params.task == "classification" and self.n_outputs > 2:
            # A multinomial model has coefficients for every class, while the Newton limit counts one class fewer.
            hessian_size = max(n_columns, 2 * MAX_NEWTON_COEFFICIENTS)
        n_design_copies = _EXTERNAL_DESIGN_COPIES if self.params.external_estimators else _DESIGN_COPIES
        return int(_FLOAT_BYTES * (n_design_copies * n_rows * n_columns + _HESSIAN_COPIES * hessian_size**2))

    def _estimate_stacking_bytes(self, n_rows: int) -> int:
        n_weights = min(self.params.effective_n_neighbors, self.n_regions) + 1
        holdout_fraction = min(_HOLDOUT_SIZE_MARGIN * self.params.effective_stack_fraction, 1)
        return int(_STACKING_ERROR_COPIES * _FLOAT_BYTES * n_rows * holdout_fraction * n_weights * self.n_outputs)

    def _compute_default_guidance_rows(self) -> int:
        n_rows = max(_MIN_GUIDANCE_ROWS, _GUIDANCE_ROWS_PER_REGION * self.n_regions)
        n_rows = min(n_rows, _MAX_GUIDANCE_VALUES // self.max_columns)
        return max(n_rows, _MIN_GUIDANCE_ROWS_PER_REGION * self.n_regions)

    def _estimate_expert_bytes(self, candidate: ExpertCandidate) -> int:
        """An external estimator is assumed to be as large as a linear expert. Training checks its real size."""
        n_vectors = _COEFFICIENT_COPIES * self.n_outputs + 1  # the last is `column_indices`
        linear_bytes = _FLOAT_BYTES * n_vectors * (self.max_columns + 1) + _EXPERT_OVERHEAD_BYTES
        if not isinstance(candidate, TreeParams):
            return linear_bytes
        n_trees = candidate.n_estimators * candidate.count_trees_per_round(self.n_outputs)
        return linear_bytes + n_trees * plan_expert_trees(self.data.schema, self.region_rows, candidate).tree_bytes

    def _compute_available_bytes(self, resources: Resources) -> int:
        """Return the budget without the memory that every phase needs."""
        fixed_bytes = _BIN_EDGE_COPIES * self.data.schema.bin_edges.nbytes
        fixed_bytes += resources.n_threads * _ROUTING_BYTES_PER_THREAD
        if resources.reserved_bytes or resources.n_workers:
            fixed_bytes += _SKLEARN_IMPORT_BYTES
        return int((1 - ALLOCATOR_OVERHEAD_FRACTION) * resources.budget_bytes) - fixed_bytes

    def _estimate_reader_bytes(self, resources: Resources) -> int:
        """Estimate what one thread needs to read the table."""
        data = self.data
        if isinstance(data, ProfiledSource):
            batch_rows = compute_batch_rows(data.source.values_per_row, resources)
            decoder_bytes = data.source.table.reader_bytes
        else:
            batch_rows = data.block_rows
            decoder_bytes = 0
        return decoder_bytes + _BATCH_COPIES * min(batch_rows, data.n_rows) * self.raw_row_bytes

    def _estimate_peak_bytes(self, resources: Resources, storage: _BucketStorage, fitting_bytes: int) -> int:
        """Return the maximum over the phases, of which fitting the experts needs `fitting_bytes` and the buckets."""
        reader_bytes = self._estimate_reader_bytes(resources)
        sample_bytes = self.guidance_rows * self.raw_row_bytes
        # The sample is held together with the readers, and then with its concatenated copy.
        sampling_bytes = sample_bytes + max(sample_bytes, resources.n_threads * reader_bytes)

        n_design_copies = _EXTERNAL_DESIGN_COPIES if self.params.reduction == "pca" else _DESIGN_COPIES
        design_row_bytes = _FLOAT_BYTES * n_design_copies * self.max_columns
        partitioning_bytes = int(self.guidance_rows * (self.raw_row_bytes + design_row_bytes))

        segment_bytes = min(storage.segment_bytes, self.shuffled_bytes)
        shuffling_bytes = resources.n_threads * (reader_bytes + _SEGMENT_COPIES * segment_bytes)
        return max(sampling_bytes, partitioning_bytes, storage.resident_bytes + max(shuffling_bytes, fitting_bytes))

    def _select_bucket_storage(self, resources: Resources, fitting_bytes: int) -> _BucketStorage:
        if not resources.has_shared_scratch:
            resident_bytes = _WORKER_BUCKET_COPIES * self.shuffled_bytes // resources.n_workers
            return _BucketStorage("workers", resident_bytes, _RESIDENT_SEGMENT_BYTES)

        available_bytes = self._compute_available_bytes(resources)
        if not resources.n_workers:
            in_memory = _BucketStorage("memory", self.shuffled_bytes, _RESIDENT_SEGMENT_BYTES)
            margin_bytes = self.model_bytes + self.shuffled_bytes // _IN_MEMORY_MARGIN_DIVISOR
            if self._estimate_peak_bytes(resources, in_memory, fitting_bytes) + margin_bytes <= available_bytes:
                return in_memory

        thread_bytes = available_bytes // resources.n_threads - self._estimate_reader_bytes(resources)
        segment_bytes = max(thread_bytes // _SEGMENT_BUDGET_DIVISOR, _MIN_DISK_SEGMENT_BYTES)
        segment_bytes = min(segment_bytes, _MAX_DISK_SEGMENT_BYTES)
        n_segments = self.shuffled_bytes // segment_bytes
        return _BucketStorage("disk", _INDEX_BYTES_PER_REGION * self.n_regions * n_segments, segment_bytes)


def _count_model_copies(resources: Resources) -> int:
    return _CLUSTER_MODEL_COPIES if resources.n_workers else 1


def create_expert_plan(
    data: TrainingData, params: ExpertParams, resources: Resources, free_disk_bytes: float
) -> ExpertPlan:
    """Plan a run, or raise ResourceError if it cannot fit `resources` and `free_disk_bytes`."""
    planner = _ExpertPlanner(data, params)
    description = (
        f"training {planner.n_regions:,} expert(s), of about {format_bytes(planner.model_bytes)} in total, "
        f"with regions of {planner.region_rows:,} rows"
    )
    return require_plan(planner.try_plan, resources, free_disk_bytes, description, [MEMORY_REMEDY])


def create_expert_fit_plan(
    data: TrainingData,
    params: ExpertParams,
    plan: ExpertPlan,
    max_bucket_rows: int,
    n_columns: int,
    resources: Resources,
) -> ExpertFitPlan:
    """Plan the fits for a design matrix of up to [max_bucket_rows, n_columns], or raise ResourceError."""
    planner = _ExpertPlanner(data, params)
    task_bytes = planner.estimate_fit_task_bytes(max_bucket_rows, n_columns)
    try_plan = partial(planner.try_fit_plan, task_bytes, plan.resident_bucket_bytes)
    description = f"fitting the largest region, of {max_bucket_rows:,} rows,"
    # A larger guidance sample estimates the regions' sizes better, so that oversized regions are divided.
    return plan_within_budget(try_plan, resources, description, " or guidance_rows")
