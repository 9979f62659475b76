"""Cache finished experts, so that a run that was killed or failed fits only the remaining ones when it resumes.

An *expert* is the model that is fitted to one region of the rows.

Experts are saved in batches, each a `store.container` group in the run's `ResultCache`. An expert is reused only if the
parameters, the seed, the feature encoder, the code of external estimators and its rows are all unchanged.
"""

import hashlib
import logging
import uuid
from typing import NamedTuple

from daskforest.core.errors import StoreError
from daskforest.core.filesystem import remove_path
from daskforest.core.json_values import to_json_value
from daskforest.core.paths import Location
from daskforest.core.version import VERSION
from daskforest.engine.checkpoint import CheckpointSchedule, ResultCache
from daskforest.learners.experts.expert import Expert
from daskforest.learners.experts.external_estimators import get_checkpoint_trusted_types, hash_estimator_modules
from daskforest.learners.experts.fitting import ExpertFitConfig
from daskforest.learners.experts.params import is_external_estimator
from daskforest.learners.experts.storage import read_experts, write_experts
from daskforest.store.blocks import RawBlock
from daskforest.store.container import ContainerReader, compute_json_digest, open_staged_write
from daskforest.store.schema_codec import encode_schema

logger = logging.getLogger(__name__)

_MAX_SAVE_TIME_FRACTION = 0.1
_CACHE_KEY_LENGTH = 32
_ENTRIES_MANIFEST_KEY = "shelved"  # the manifest key of [expert index, rows digest] for each expert of a batch


class CachedExpert(NamedTuple):
    """An expert, and the result of `compute_rows_digest` for the rows that it was fitted to."""

    rows_digest: str
    expert: Expert


class ExpertCache:
    """The saved experts of one `ExpertFitConfig`."""

    def __init__(self, result_cache: ResultCache, config: ExpertFitConfig) -> None:
        self._config = config
        self._batches = result_cache.select(_compute_cache_key(config))
        self._schedule = CheckpointSchedule(_MAX_SAVE_TIME_FRACTION)
        self._unsaved_experts: dict[int, CachedExpert] = {}

    def load_cached_experts(self) -> dict[int, CachedExpert]:
        """Return the experts that earlier attempts finished, by expert index. Unreadable batches are removed."""
        trusted = get_checkpoint_trusted_types(self._config.params.external_estimators)
        cached_experts: dict[int, CachedExpert] = {}
        for batch_path in self._batches.list_paths():
            try:
                cached_experts |= self._read_batch(batch_path, trusted)
            except StoreError as error:
                logger.warning("Some of the checkpoint's experts cannot be loaded, and are fitted again: %s", error)
                remove_path(batch_path)
        if cached_experts:
            logger.info("Resuming with %d finished expert(s), if their rows are unchanged", len(cached_experts))
        return cached_experts

    def _read_batch(self, batch_path: Location, trusted: list[str]) -> dict[int, CachedExpert]:
        reader = ContainerReader(batch_path, "model")
        with reader.translate_read_errors("its experts"):
            experts = read_experts(reader, self._config.feature_encoder, self._config.params, trusted)
            entries = reader.manifest[_ENTRIES_MANIFEST_KEY]
            return {
                expert_index: CachedExpert(rows_digest, expert)
                for (expert_index, rows_digest), expert in zip(entries, experts, strict=True)
            }

    def add_expert(self, expert_index: int, cached_expert: CachedExpert) -> None:
        """Add an expert to the next batch, and save that if a checkpoint is due."""
        self._unsaved_experts[expert_index] = cached_expert
        if self._schedule.is_due():
            self.flush()

    def flush(self) -> None:
        """Save the unsaved experts as one batch."""
        batch = self._unsaved_experts
        self._unsaved_experts = {}
        if not batch:
            return
        with self._schedule.measure_save():
            batch_path = self._batches.prepare_path(uuid.uuid4().hex)
            with open_staged_write(batch_path, "model", durable=False) as staged_write:
                write_experts(staged_write, [cached.expert for cached in batch.values()], self._config.feature_encoder)
                entries = [[expert_index, cached.rows_digest] for expert_index, cached in batch.items()]
                staged_write.manifest[_ENTRIES_MANIFEST_KEY] = entries


def compute_rows_digest(expert_index: int, rows: RawBlock) -> str:
    """Return a digest of an expert's rows, and of its index, which determines its random key."""
    digest = hashlib.sha256(str(expert_index).encode())
    for array in rows:
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def _compute_cache_key(config: ExpertFitConfig) -> str:
    """Return a digest of everything that an expert depends on, except for its index and its rows."""
    import joblib
    import sklearn

    params = config.params
    code_versions = [sklearn.__version__, *hash_estimator_modules(params.external_estimators)]
    specs = [joblib.hash(spec) if is_external_estimator(spec) else spec for spec in params.candidate_specs]
    parameters = params.parameters | {"experts": specs}
    schema_values, schema_arrays = encode_schema(config.feature_encoder.schema)
    arrays = [*schema_arrays.values(), *config.feature_encoder.arrays.values()]
    array_digests = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
    inputs = [VERSION, code_versions, parameters, config.seed, config.is_single_expert, schema_values, array_digests]
    return compute_json_digest(to_json_value(inputs))[:_CACHE_KEY_LENGTH]
