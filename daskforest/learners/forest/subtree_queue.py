"""A buffer for finished subtrees whose tree is not complete yet.

A tree is written in preorder, and each split stores the number of splits in its left subtree. So the root cannot be
written until the sizes of the subtrees below it are known, and those subtrees can exceed the memory limit.
"""

import tempfile
from collections import deque
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from daskforest.core.dtypes import Array, Tree, allocate_tree
from daskforest.core.paths import Location

MAX_QUEUE_MEMORY_BYTES = 2**22  # beyond this, the queue moves to a temporary file


class SubtreeQueue(AbstractContextManager["SubtreeQueue"]):
    """A first-in, first-out queue of trees that spills to disk. Exiting the context deletes its file."""

    def __init__(self, directory: Location) -> None:
        """Spill to `directory` if it is an existing local directory, and otherwise to the system's temporary one."""
        local_directory = str(directory) if isinstance(directory, Path) and directory.is_dir() else None
        self._file = tempfile.SpooledTemporaryFile(MAX_QUEUE_MEMORY_BYTES, dir=local_directory)  # noqa: SIM115
        self._array_lengths: deque[list[int]] = deque()  # for each queued tree
        self._read_offset = 0
        self._write_offset = 0

    def __exit__(self, *_exception_info: object) -> None:
        self._file.close()

    @property
    def n_bytes(self) -> int:
        """The total size of the queued trees."""
        return self._write_offset - self._read_offset

    def push_subtree(self, tree: Tree) -> None:
        """Append a copy of `tree`."""
        self._file.seek(self._write_offset)
        for array in tree:
            self._write_offset += self._file.write(_view_bytes(array))
        self._array_lengths.append([len(array) for array in tree])

    def pop_subtree(self) -> Tree:
        """Remove and return the oldest tree."""
        tree = allocate_tree(*self._array_lengths.popleft())
        self._file.seek(self._read_offset)
        for array in tree:
            self._read_offset += self._file.readinto(_view_bytes(array))
        if not self._array_lengths:  # reuse the file from its start
            self._read_offset = 0
            self._write_offset = 0
        return tree


def _view_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
