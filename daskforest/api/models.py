"""Saving and loading the model of any learner."""

from collections.abc import Sequence

from daskforest.api.registry import get_learner, list_learner_names
from daskforest.core.errors import StoreError
from daskforest.core.paths import LocationLike
from daskforest.engine.learner import AnyLearner
from daskforest.model.base import Model
from daskforest.model.codec import decode_learner_name
from daskforest.model.storage import load_if_fits
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.runtime.resources import Resources
from daskforest.store.container import ContainerReader, open_staged_write
from daskforest.store.manifest import ManifestSection


def get_model_learner(model: Model) -> AnyLearner:
    return get_learner(model.metadata.params.learner)


def read_model_learner(reader: ContainerReader) -> AnyLearner:
    """Return the learner of a saved model, from its manifest alone."""
    with reader.translate_read_errors("its manifest"):
        name = decode_learner_name(ManifestSection(reader.manifest))
    if name not in list_learner_names():
        raise StoreError(f"{reader.path} was trained by the learner {name!r}, which is not registered")
    return get_learner(name)


def save_model(path: LocationLike, model: Model, durable: bool = True) -> None:
    """Write `model` to `path`, atomically replacing any model there. `durable` flushes it to the disk first."""
    with open_staged_write(path, "model", durable) as staged_write:
        get_model_learner(model).write_model(staged_write, model)


def open_model(path: LocationLike, resources: Resources | None = None, trusted: Sequence[str] | None = ()) -> Model:
    """Return a saved model. Trees stay in the store, and are validated as they are read.

    `Learner.read_model` describes `resources` and `trusted`.
    """
    reader = ContainerReader(path, "model")
    model: Model = read_model_learner(reader).read_model(reader, resources, trusted)
    return model


def load_model(path: LocationLike, budget_bytes: int, trusted: Sequence[str] = ()) -> Model:
    """Return a saved model that has been validated in full. It is in memory if it fits `budget_bytes`."""
    model = load_if_fits(open_model(path, Resources(1, budget_bytes), trusted), budget_bytes)
    if isinstance(model, StoredTreeEnsemble):
        model.verify_trees()
    return model
