"""A helper for tests that compare a model in memory with one that is streamed from its store."""

from daskforest import load
from daskforest.api.models import open_model
from daskforest.model import stored_ensemble


def create_streamed_copy(model, path, monkeypatch):
    """Save `model` to `path`, and return an estimator that reads its trees from there in small fragments."""
    model.save(path)
    monkeypatch.setattr(stored_ensemble, "MAX_FRAGMENT_BYTES", 2000)
    streamed_model = load(path)
    streamed_model.forest_ = open_model(path)
    return streamed_model
