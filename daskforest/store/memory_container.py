"""A model container that is held in memory, so that a pickle can contain the versioned model format.

It has the manifest and the arrays of a saved model, and learners write and read it through the same interfaces. It has
no generation, compression or checksums, so its content depends on the model alone.
"""

import json
from pathlib import Path
from typing import TypedDict, cast

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import StoreError
from daskforest.core.paths import Location
from daskforest.store.arrays import ChunkedArray, MemoryDirectory
from daskforest.store.container import ContainerReader, StagedWrite, check_format_version


class SerializedModel(TypedDict):
    """The content of a container as a plain dict. Its keys are part of the pickle format."""

    manifest: str  # JSON
    arrays: dict[str, Array]  # written as little-endian, and read in either byte order
    # Third-party objects, such as scikit-learn estimators among local experts. A saved model stores them with skops.
    # Here, pickle stores them, which needs neither skops nor a list of trusted types.
    objects: dict[str, list[object]]


class MemoryStagedWrite(StagedWrite):
    """Collects what a learner's `write_model` writes. Call `to_serialized_model` in place of `begin` and `commit`."""

    embedded_objects: dict[str, list[object]]

    def __init__(self) -> None:
        self.content_type = "model"
        self.manifest = {}
        self.embedded_objects = {}
        self._memory_directory = MemoryDirectory()
        self.directory = cast(Location, self._memory_directory)

    def to_serialized_model(self) -> SerializedModel:
        """Return everything that has been written."""
        manifest = self.manifest | {"content": self.content_type, "format_version": self.compute_format_version()}
        arrays = {
            name: array.astype(array.dtype.newbyteorder("<"), copy=False)
            for name, array in self._memory_directory.get_arrays().items()
        }
        return {"manifest": json.dumps(manifest), "arrays": arrays, "objects": self.embedded_objects}


class MemoryContainerReader(ContainerReader):
    """Presents a `SerializedModel` to a learner's `read_model`. Each array is one chunk."""

    def __init__(self, serialized_model: SerializedModel, source_name: str) -> None:
        """`source_name` replaces the path in error messages."""
        self.path = self.directory = Path(source_name)
        self.content_type = "model"
        self.embedded_objects = serialized_model["objects"]
        self._values = serialized_model["arrays"]
        self.manifest = json.loads(serialized_model["manifest"]) | {"arrays": dict.fromkeys(self._values)}
        check_format_version(self.manifest, self.content_type, source_name)

    def _create_read_error(self, reason: str) -> StoreError:
        return StoreError(f"the model in {self.path} is damaged: {reason}")

    def open_array(self, name: str) -> ChunkedArray:
        if name not in self._values:
            raise self._create_read_error(f"array {name!r} is missing")
        values = self._values[name]
        native_dtype = np.dtype(values.dtype.type)  # `read_array` converts to it as it copies
        return ChunkedArray(self.directory, values.shape, native_dtype, max(1, len(values)), is_compressed=False)

    def read_chunk(self, name: str, index: int) -> Array:
        return np.asarray(self._values[name], self.open_array(name).dtype)

    def count_stored_bytes(self) -> int:
        return sum(values.nbytes for values in self._values.values())
