"""The interface of a fitted model, which is all that prediction and evaluation depend on."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

from daskforest.core.dtypes import Array
from daskforest.model.artifacts import EMPTY_ARTIFACTS, TrainingArtifacts
from daskforest.model.encoder import BinEncoder
from daskforest.model.metadata import ModelMetadata


class Model(ABC):
    """A fitted model of any learner.

    Prediction has two steps: `encoder.encode` converts a batch of raw rows, and `predict_encoded` maps the result to
    outputs. Models are sent to Dask workers, so they must be picklable, and they are not modified after training.
    """

    metadata: ModelMetadata
    artifacts: TrainingArtifacts = EMPTY_ARTIFACTS

    @cached_property
    def encoder(self) -> BinEncoder:
        """The default encoder returns bin indices [n_rows, n_features], dense or CSR like its input."""
        return BinEncoder(self.metadata.schema)

    @abstractmethod
    def predict_encoded(self, rows: Any, /) -> Array:
        """Return float64[n_rows, n_outputs], class probabilities or target values, for a result of `encoder`."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a SHA-256 digest of everything that predictions depend on, to compare the results of two runs."""

    @abstractmethod
    def __sizeof__(self) -> int:
        """Return the bytes of memory that the model holds. The planners and Dask both use it."""

    @property
    def n_traversals_per_row(self) -> int:
        """The cost of predicting one row, in traversals of one tree. It decides the size of prediction tasks."""
        return 1

    def decode_outputs(self, outputs: Array) -> Array:
        """Convert a result of `predict_encoded` to a label or target values per row. The first class wins a tie."""
        if not self.metadata.params.is_regression:
            return self.metadata.classes[outputs.argmax(axis=1)]
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs
