"""The interface of everything that computes metrics from a stream of batches."""

from abc import ABC, abstractmethod
from typing import Generic, Self, TypeVar

from daskforest.core.dtypes import Array

ResultT = TypeVar("ResultT")


class MetricAccumulator(ABC, Generic[ResultT]):
    """Holds sufficient statistics of the rows so far. A new accumulator has no rows."""

    @abstractmethod
    def update(self, targets: Array, outputs: Array, weights: Array | float = 1.0) -> None:
        """Add a batch of rows. The arrays are neither changed nor kept."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Add the rows of `other`, which must have been constructed with the same arguments."""

    @abstractmethod
    def compute(self) -> ResultT:
        """Return the result for the rows so far. More rows can be added afterwards."""
