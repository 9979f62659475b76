"""Save and open tree ensembles, and the components that all models share. docs/formats.md specifies the layout.

The array "starts" holds an ensemble's `tree_offsets`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from daskforest.core.dtypes import SPLIT_DTYPE, Array, Tree, allocate_tree
from daskforest.core.errors import ResourceError
from daskforest.core.filesystem import get_free_disk_bytes
from daskforest.model.array_checks import check_array_layout, check_offsets
from daskforest.model.artifacts import TrainingArtifacts
from daskforest.model.base import Model
from daskforest.model.codec import (
    TREE_ARRAY_NAMES,
    decode_oblique_splits,
    decode_residuals,
    decode_rotations,
    decode_tree_metadata,
    encode_metadata,
    encode_oblique_splits,
    encode_residuals,
    encode_rotations,
    encode_tree_scales,
)
from daskforest.model.metadata import ModelMetadata, TreeMetadata
from daskforest.model.oblique_splits import ObliqueSplits
from daskforest.model.rotation import Rotations
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.tree_params import TreeParams
from daskforest.model.trees import TreeFragments, rebase_fragments
from daskforest.runtime.memory import format_bytes
from daskforest.runtime.resources import Resources, plan_within_budget
from daskforest.store.arrays import AppendableArray
from daskforest.store.container import ContainerReader, StagedWrite
from daskforest.store.manifest import ManifestSection

MAX_LOADED_BUDGET_FRACTION = 0.5  # a larger model stays in its store

ModelT = TypeVar("ModelT", bound=Model)

_MAX_ROTATION_BUDGET_FRACTION = 0.8  # rotations are always loaded, even if the trees stay in the store
_SAMPLE_BYTES = 2**25  # after this much is written, the size of the remaining trees is extrapolated
_WORDS_PER_SPLIT = SPLIT_DTYPE.itemsize // np.dtype(np.uint32).itemsize


def _to_stored_layout(tree: Tree) -> Tree:
    """View the splits as uint32[n_splits, 3], because Zarr has no stable record dtype."""
    return tree._replace(splits=tree.splits.view(np.uint32).reshape(-1, _WORDS_PER_SPLIT))


_EMPTY_STORED_ARRAYS = dict(zip(TREE_ARRAY_NAMES, _to_stored_layout(allocate_tree(0, 0, 0, 0)), strict=True))


class TreeWriter:
    """Appends trees to a staged write as they are finished."""

    def __init__(self, staged_write: StagedWrite, n_expected_trees: int = 0) -> None:
        """`n_expected_trees` is used only to check for enough disk space."""
        self.staged_write = staged_write
        self.n_expected_trees = n_expected_trees
        self._arrays = {
            name: AppendableArray(staged_write.directory / name, template)
            for name, template in _EMPTY_STORED_ARRAYS.items()
        }
        self._tree_offsets = [[0] * len(TREE_ARRAY_NAMES)]
        self._n_resumed_trees = 0
        self._is_disk_space_checked = False

    def __len__(self) -> int:
        return len(self._tree_offsets) - 1

    def add_tree(self, fragments: TreeFragments) -> None:
        """Append a tree. Raise ResourceError if the remaining trees are not expected to fit on the disk."""
        for fragment in rebase_fragments(fragments):
            for array, rows in zip(self._arrays.values(), _to_stored_layout(fragment), strict=True):
                array.append(rows)
        self._tree_offsets.append([array.n_rows for array in self._arrays.values()])
        written_bytes = sum(array.stored_bytes for array in self._arrays.values())
        if written_bytes >= _SAMPLE_BYTES and not self._is_disk_space_checked:
            self._is_disk_space_checked = True
            self._check_disk_space(written_bytes // (len(self) - self._n_resumed_trees))

    def _check_disk_space(self, bytes_per_tree: int) -> None:
        required_bytes = bytes_per_tree * (self.n_expected_trees - len(self))
        free_bytes = get_free_disk_bytes(self.staged_write.directory)
        if required_bytes > free_bytes:
            raise ResourceError(
                f"the remaining trees will take about {format_bytes(required_bytes)}, but "
                f"{self.staged_write.path.parent} has {format_bytes(free_bytes)} free; use another directory, or set "
                "max_depth or min_samples_leaf"
            )

    def get_state(self) -> dict[str, Array]:
        """Return the offsets and buffered rows, which are not yet in the staged write. Call it only between trees."""
        buffered_rows = {name: array.buffered_rows.copy() for name, array in self._arrays.items()}
        return {"starts": np.array(self._tree_offsets, np.int64), **buffered_rows}

    def restore_state(self, state: Mapping[str, Array]) -> None:
        """Continue from a result of `get_state`, which must come from a writer of the same staged write."""
        self._tree_offsets = state["starts"].tolist()
        self._n_resumed_trees = len(self)
        for (name, array), n_rows in zip(self._arrays.items(), self._tree_offsets[-1], strict=True):
            array.restore_state(n_rows, state[name])

    def close(self, metadata: TreeMetadata, artifacts: TrainingArtifacts) -> None:
        """Flush the trees and write everything else. The caller commits the staged write."""
        for array in self._arrays.values():
            array.close()
        self.staged_write.write_array("starts", np.array(self._tree_offsets, np.int64))
        write_metadata(self.staged_write, metadata, artifacts)
        self.staged_write.manifest.update(encode_tree_scales(metadata))
        if metadata.rotations is not None:
            _write_rotations(self.staged_write, metadata.rotations)
        arrays: dict[str, Array] = {}
        if metadata.oblique_splits:
            arrays |= encode_oblique_splits(metadata.oblique_splits)
        if artifacts.residuals:
            arrays |= encode_residuals(artifacts.residuals)
        for name, values in arrays.items():
            self.staged_write.write_array(name, values)


def _write_rotations(staged_write: StagedWrite, rotations: Rotations) -> None:
    """Write the arrays flat and their shapes to the manifest, because any of their dimensions may be 0."""
    arrays = encode_rotations(rotations)
    staged_write.manifest.update(rotations={key: list(array.shape) for key, array in arrays.items()})
    for key, array in arrays.items():
        staged_write.write_array(f"rotation_{key}", array.reshape(-1))


def write_tree_ensemble(staged_write: StagedWrite, ensemble: TreeEnsemble) -> None:
    """Write a finished ensemble, one fragment at a time. The caller commits the staged write."""
    writer = TreeWriter(staged_write, len(ensemble))
    for tree_index in range(len(ensemble)):
        writer.add_tree(ensemble.iter_fragments(tree_index))
    writer.close(ensemble.metadata, ensemble.artifacts)


def open_tree_ensemble(
    reader: ContainerReader, params: TreeParams, resources: Resources | None = None
) -> StoredTreeEnsemble:
    """Read and validate everything but the trees. Raise ResourceError if the rotations do not fit `resources`."""
    with reader.translate_read_errors("its manifest"):
        metadata = decode_tree_metadata(ManifestSection(reader.manifest), reader.read_schema(), params)
        expected_length = metadata.n_raw_outputs if params.is_additive else 0
        if len(metadata.baseline) != expected_length:
            raise ValueError(f"key 'baseline' has length {len(metadata.baseline)}; expected {expected_length}")
    with reader.translate_read_errors("its rotations"):
        if "rotations" in reader.manifest:
            metadata = replace(metadata, rotations=_read_rotations(reader, metadata, resources))
    with reader.translate_read_errors("its oblique splits"):
        if "plane_starts" in reader.manifest["arrays"]:
            metadata = replace(metadata, oblique_splits=_read_oblique_splits(reader, metadata))
    with reader.translate_read_errors("its trees"):
        tree_offsets = _read_tree_offsets(reader)
    artifacts = _read_artifacts(reader, metadata, len(tree_offsets) - 1)
    return StoredTreeEnsemble(metadata, reader, tree_offsets, artifacts)


def _read_rotations(reader: ContainerReader, metadata: TreeMetadata, resources: Resources | None) -> Rotations:
    keys = ManifestSection(reader.manifest).get_section("rotations").list_keys()
    rotation_bytes = sum(reader.open_array(f"rotation_{key}").n_bytes for key in keys)
    required_budget_bytes = int(rotation_bytes / _MAX_ROTATION_BUDGET_FRACTION)

    def try_plan(candidate: Resources) -> bool | None:
        return True if required_budget_bytes <= candidate.budget_bytes else None

    if resources is not None:
        plan_within_budget(try_plan, resources, "using this model's rotations")
    rotations = decode_rotations(reader)
    expected_count = metadata.params.effective_n_rotations
    if len(rotations) != expected_count:
        raise ValueError(f"array 'rotation_matrices' has {len(rotations)} matrices; expected {expected_count}")
    rotations.validate_arrays(metadata.schema)
    return rotations


def _read_oblique_splits(reader: ContainerReader, metadata: TreeMetadata) -> ObliqueSplits:
    if not metadata.params.allows_oblique_splits or metadata.rotations is not None:
        raise ValueError(
            f"array 'plane_starts' is present; expected none with this model's {metadata.params.learner!r} parameters"
        )
    oblique_splits = decode_oblique_splits(reader)
    oblique_splits.validate_arrays(metadata.schema)
    return oblique_splits


def _read_tree_offsets(reader: ContainerReader) -> Array:
    """Read "starts", and check it against the metadata of the tree arrays without reading their chunks."""
    tree_offsets = reader.read_array("starts")
    array_lengths = []
    for name, template in _EMPTY_STORED_ARRAYS.items():
        array = reader.open_array(name)
        if array.dtype != template.dtype or array.shape[1:] != template.shape[1:]:
            raise ValueError(
                f"array {name!r} has dtype {array.dtype} and row shape {array.shape[1:]}; "
                f"expected dtype {template.dtype} and row shape {template.shape[1:]}"
            )
        array_lengths.append(array.shape[0])
    check_array_layout("starts", tree_offsets, np.int64, (len(tree_offsets), len(TREE_ARRAY_NAMES)))
    check_offsets("starts", tree_offsets)
    if tree_offsets[-1].tolist() != array_lengths:
        raise ValueError(f"array 'starts' ends at {tree_offsets[-1].tolist()}; expected {array_lengths}")
    split_counts, leaf_counts, _, _ = np.diff(tree_offsets, axis=0).T
    invalid_trees = np.flatnonzero(leaf_counts != split_counts + 1)
    if len(invalid_trees):
        tree_index = invalid_trees[0]
        raise ValueError(
            f"array 'starts' has {leaf_counts[tree_index]} leaves for tree {tree_index}; "
            f"expected {split_counts[tree_index] + 1}"
        )
    return tree_offsets


def _read_artifacts(reader: ContainerReader, metadata: TreeMetadata, n_trees: int) -> TrainingArtifacts:
    residuals = None
    with reader.translate_read_errors("its residuals"):
        if "residual_values" in reader.manifest["arrays"]:
            residuals = decode_residuals(reader)
            residuals.validate_arrays(n_trees, metadata.n_outputs, metadata.schema)
    return TrainingArtifacts(residuals, reader.manifest.get("history"), read_row_hashes(reader, metadata.n_rows))


def write_metadata(staged_write: StagedWrite, metadata: ModelMetadata, artifacts: TrainingArtifacts) -> None:
    """Write the components that every model has: its schema, parameters, seed, row hashes and history."""
    staged_write.write_schema(metadata.schema)
    staged_write.manifest.update(encode_metadata(metadata))
    staged_write.manifest["history"] = artifacts.history
    if artifacts.row_hashes is not None:
        staged_write.write_array("row_hashes", artifacts.row_hashes)


def read_row_hashes(reader: ContainerReader, n_rows: int) -> Array | None:
    """Return None for a model that was saved without `row_hashes`."""
    with reader.translate_read_errors("its row hashes"):
        if "row_hashes" not in reader.manifest["arrays"]:
            return None
        row_hashes = reader.read_array("row_hashes")
        if row_hashes.dtype != np.uint32 or row_hashes.ndim != 1 or len(row_hashes) > n_rows:
            raise ValueError(
                f"array 'row_hashes' has dtype {row_hashes.dtype} and shape {row_hashes.shape}; "
                f"expected at most {n_rows} uint32 values"
            )
    return row_hashes


def load_if_fits(model: ModelT, budget_bytes: float) -> ModelT | TreeEnsemble:
    """Load a stored ensemble if it leaves enough of `budget_bytes` for prediction. Return any other model unchanged."""
    if isinstance(model, StoredTreeEnsemble) and model.loaded_bytes <= MAX_LOADED_BUDGET_FRACTION * budget_bytes:
        return model.load_trees()
    return model
