"""Collect the trees of a model that is not being saved: in memory up to a budget, and then in a temporary store."""

import logging
import os
import weakref
from itertools import chain
from typing import Self

from daskforest.core.dtypes import Tree
from daskforest.core.filesystem import remove_path
from daskforest.core.paths import Location
from daskforest.model.artifacts import EMPTY_ARTIFACTS, TrainingArtifacts
from daskforest.model.metadata import TreeMetadata
from daskforest.model.storage import TreeWriter, open_tree_ensemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.trees import TreeFragments, concatenate_trees, count_tree_bytes, join_fragments
from daskforest.runtime.memory import release_freed_memory
from daskforest.runtime.runner import Runner
from daskforest.store.container import ContainerReader, StagedWrite

logger = logging.getLogger(__name__)


class TreeCollector:
    """Holds finished trees in memory, and spills all of them to scratch space once they exceed the budget.

    Leaving the context removes the temporary store, unless `build_model` has passed it to a model.
    """

    def __init__(self, n_expected_trees: int, budget_bytes: int, runner: Runner) -> None:
        self._n_expected_trees = n_expected_trees
        self._available_bytes = budget_bytes
        self._runner = runner
        self._trees: list[Tree] = []
        self._staged_write: StagedWrite | None = None  # set by the spill, together with `_writer`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        if self._staged_write is not None:
            remove_path(self._staged_write.path.parent)

    def __len__(self) -> int:
        return len(self._trees if self._staged_write is None else self._writer)

    def add_tree(self, fragments: TreeFragments) -> None:
        """Append a tree. The budget is checked after each fragment, because one tree alone may exceed it."""
        remaining_fragments = iter(fragments)
        buffered_fragments: list[Tree] = []
        while self._staged_write is None:
            fragment = next(remaining_fragments, None)
            if fragment is None:
                self._trees.append(join_fragments(buffered_fragments))
                return
            buffered_fragments.append(fragment)
            self._available_bytes -= count_tree_bytes(fragment)
            if self._available_bytes < 0:
                self._spill_trees()
        self._writer.add_tree(chain(buffered_fragments, remaining_fragments))

    def _spill_trees(self) -> None:
        directory = self._runner.create_scratch_directory()
        self._staged_write = StagedWrite(directory / "model.zarr", "model")
        logger.info("The model exceeds the memory limit; writing its trees to %s", self._staged_write.path.parent)
        self._staged_write.begin()
        self._writer = TreeWriter(self._staged_write, self._n_expected_trees)
        while self._trees:
            self._writer.add_tree([self._trees.pop(0)])
        release_freed_memory()

    def build_model(self, metadata: TreeMetadata, artifacts: TrainingArtifacts = EMPTY_ARTIFACTS) -> TreeEnsemble:
        """Return the ensemble. A temporary store is removed when the last model that reads it is garbage collected."""
        if self._staged_write is None:
            trees, tree_offsets = concatenate_trees(self._trees)
            return TreeEnsemble(metadata, trees, tree_offsets, artifacts)
        self._writer.close(metadata, artifacts)
        self._staged_write.commit(durable=False)
        ensemble = open_tree_ensemble(ContainerReader(self._staged_write.path, "model"), metadata.params)
        weakref.finalize(ensemble.reader, _remove_temporary_store, self._staged_write.path.parent, os.getpid())
        self._staged_write = None
        return ensemble


def _remove_temporary_store(directory: Location, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the finalizer, but its parent still reads the store
        remove_path(directory)
