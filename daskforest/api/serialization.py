"""Convert the model of any learner to and from plain values in the versioned model format, for pickles."""

import math

from daskforest.api.models import get_model_learner, read_model_learner
from daskforest.model.base import Model
from daskforest.model.storage import load_if_fits
from daskforest.store.memory_container import MemoryContainerReader, MemoryStagedWrite, SerializedModel

# The keys of a model's history that describe the training run and its machine, and so differ between equal models.
_RUN_HISTORY_KEYS = frozenset(
    {
        "phases",
        "resumed_trees",
        "in_memory",
        "workers",
        "threads",
        "device",
        "limit_bytes",
        "table_bytes",
        "scratch_bytes",
        "worker_peak_bytes",
    }
)


def serialize_model(model: Model) -> SerializedModel:
    """Return the whole model, even if its trees are in a store, without the timings and memory use of its training."""
    staged_write = MemoryStagedWrite()
    get_model_learner(model).write_model(staged_write, model)
    history = staged_write.manifest.get("history")
    if history is not None:
        staged_write.manifest["history"] = {key: history[key] for key in history if key not in _RUN_HISTORY_KEYS}
    return staged_write.to_serialized_model()


def deserialize_model(serialized_model: SerializedModel, source_name: str = "the pickle") -> Model:
    """Return a serialized model in memory. Raise StoreError, naming `source_name`, if it is invalid."""
    reader = MemoryContainerReader(serialized_model, source_name)
    model: Model = read_model_learner(reader).read_model(reader, None, ())
    return load_if_fits(model, math.inf)
