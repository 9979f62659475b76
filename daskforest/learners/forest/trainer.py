"""Grow a forest's trees from a binned table, and pass them to the sink in order.

If the plan is in memory, each task grows whole trees from the whole table. Otherwise `TreeBatch` grows them out of
core. Both produce identical trees.

`engine.context` defines variants: parameter sets that are trained together.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array, Tree
from daskforest.engine.context import BinTransform, KernelRows, TreeContext, TreeSeeds
from daskforest.engine.learner import TreeSink
from daskforest.engine.scan import TableScan
from daskforest.engine.tree_learner import BlockConverter, TreeTrainer
from daskforest.learners.forest.local_grower import SubtreeGrower, grow_trees
from daskforest.learners.forest.residuals import ResidualAccumulator
from daskforest.learners.forest.tree_batch import TreeBatch
from daskforest.model.artifacts import TrainingArtifacts
from daskforest.model.trees import TreeFragments, reduce_leaf_precision
from daskforest.runtime.memory import release_freed_memory
from daskforest.runtime.tasks import TaskSpec, create_task
from daskforest.store.blocks import Block, InMemoryTable


class _TransformGroup(NamedTuple):
    """Consecutive trees that read the same bin indices. Only a rotation ensemble has more than one group."""

    bin_transform: BinTransform | None
    tree_seeds: list[TreeSeeds]


class _ResidualRecordingSink:
    """A `TreeSink` that passes each tree through a `ResidualAccumulator` to another sink."""

    def __init__(self, sink: TreeSink, accumulator: ResidualAccumulator) -> None:
        self._sink = sink
        self._accumulator = accumulator

    def __len__(self) -> int:
        return len(self._sink)

    def add_tree(self, fragments: TreeFragments) -> None:
        self._sink.add_tree(self._accumulator.accumulate_tree(len(self), fragments))


class ForestTrainer(TreeTrainer):
    """The trainer of all four forest learners. Besides the trees, its only checkpoint state is the residuals."""

    @cached_property
    def residual_accumulator(self) -> ResidualAccumulator | None:
        """The source of the residuals for quantiles. None unless a bootstrapped regression records its artifacts."""
        params = self.metadata.params
        if not params.is_regression or not params.bootstrap or self._history is None:
            return None
        runner = self.runner.local_runner if isinstance(self.table, InMemoryTable) else self.runner
        scan_context = self.tree_context.with_bin_transform(self.feature_transform.coarsener)
        accumulator = ResidualAccumulator(TableScan(self.table, scan_context, runner), self.metadata)
        if self.warm_start_model is not None and not self.is_warm_start_on_same_rows:
            accumulator.apply_warm_start(self.warm_start_model)
        return accumulator

    def get_state(self) -> dict[str, Array]:
        return {} if self.residual_accumulator is None else self.residual_accumulator.get_state()

    def restore_state(self, state: Mapping[str, Array]) -> None:
        if self.residual_accumulator is not None:
            self.residual_accumulator.restore_state(state)

    def build_artifacts(self, history: dict[str, Any]) -> TrainingArtifacts:
        accumulator = self.residual_accumulator
        if accumulator is None:
            return TrainingArtifacts(None, history)
        bootstrap_record = {"key": accumulator.bootstrap_digest, "first_tree": accumulator.first_tree_index}
        return TrainingArtifacts(accumulator.build_residuals(), history | {"bags": bootstrap_record})

    def grow_trees(self, sink: TreeSink) -> None:
        """Add the trees that `sink` does not have yet: first those of a warm start, and then new ones."""
        if self.residual_accumulator is not None:
            sink = _ResidualRecordingSink(sink, self.residual_accumulator)
        if self.warm_start_model is not None:
            # The new rows can need a coarser fixed-point scale than the earlier leaves have.
            n_dropped_bits = self.warm_start_model.metadata.scale_bits - self.metadata.scale_bits
            for tree_index in range(len(sink), len(self.warm_start_model)):
                fragments = self.warm_start_model.iter_fragments(tree_index)
                sink.add_tree(reduce_leaf_precision(fragment, n_dropped_bits) for fragment in fragments)
        requests = [(tree_index, 0) for tree_index in range(len(sink), self.metadata.params.n_estimators)]
        self.grow_requested_trees(requests, sink)

    def grow_requested_trees(self, requests: Sequence[tuple[int, int]], sink: TreeSink) -> None:
        """Add a tree for each request: the tree's index in its forest, and that forest's variant index."""
        stage = self.runner.start_stage("Growing trees", len(sink) + len(requests))
        stage.advance(len(sink))
        groups = self._group_by_transform(requests)

        def add_tree(fragments: TreeFragments) -> None:
            sink.add_tree(fragments)
            stage.advance(1)

        def add_task_result(trees: list[Tree]) -> None:
            while trees:  # removing each tree from the list frees it as soon as the sink has copied it
                add_tree([trees.pop(0)])

        if requests and self.plan.in_memory:
            self.runner.stream_results(self._iter_in_memory_tasks(groups), add_task_result)
        else:
            self._grow_out_of_core(groups, len(sink), add_tree)
        release_freed_memory()

    def _group_by_transform(self, requests: Sequence[tuple[int, int]]) -> list[_TransformGroup]:
        params = self.metadata.params
        groups = []
        for rotation_index, group_requests in groupby(requests, lambda request: params.get_rotation_index(request[0])):
            tree_seeds = [
                self.tree_context.derive_tree_seeds(tree_index, self.table, variant_index)
                for tree_index, variant_index in group_requests
            ]
            groups.append(_TransformGroup(self.feature_transform.get_bin_transform(rotation_index), tree_seeds))
        return groups

    def _grow_out_of_core(
        self, groups: list[_TransformGroup], first_tree_index: int, add_tree: Callable[[TreeFragments], None]
    ) -> None:
        for bin_transform, tree_seeds in groups:
            scan = TableScan(self.table, self.tree_context.with_bin_transform(bin_transform), self.runner)
            for start in range(0, len(tree_seeds), self.plan.trees_per_batch):
                batch_seeds = tree_seeds[start : start + self.plan.trees_per_batch]
                TreeBatch(scan, self.plan, batch_seeds, first_tree_index).grow_trees(add_tree)
                first_tree_index += len(batch_seeds)

    def _iter_in_memory_tasks(self, groups: list[_TransformGroup]) -> Iterator[TaskSpec]:
        """Yield tasks that each return a list of trees.

        With one group, all tasks share the transformed rows. With several, each task rotates its own copy of the table.
        """
        gpu_bytes = self.plan.task_gpu_bytes
        has_one_group = len(groups) == 1
        context = self.tree_context
        convert: BlockConverter = _keep_block_unchanged
        if has_one_group:
            context = context.with_bin_transform(groups[0].bin_transform)
            convert = _prepare_full_block if gpu_bytes else _build_full_kernel_rows
        context_task = self.runner.broadcast_value(context)
        rows_task = self.load_full_table(convert, context, context_task)

        trees = [(group.bin_transform, seeds) for group in groups for seeds in group.tree_seeds]
        n_tasks = self._count_in_memory_tasks(len(trees))
        for start, stop in pairwise(index * len(trees) // n_tasks for index in range(n_tasks + 1)):
            task_groups = [
                _TransformGroup(bin_transform, [seeds for _, seeds in group_trees])
                for bin_transform, group_trees in groupby(trees[start:stop], itemgetter(0))
            ]
            tree_seeds = task_groups[0].tree_seeds
            if gpu_bytes:  # rotations are not supported on a GPU, so there is one group
                yield create_task(
                    _grow_trees_on_gpu, rows_task, context_task, tree_seeds=tree_seeds, budget_bytes=gpu_bytes
                )
            elif has_one_group:
                yield create_task(grow_trees, rows_task, context_task, tree_seeds=tree_seeds)
            else:
                yield create_task(_grow_rotated_trees, rows_task, context_task, groups=task_groups)

    def _count_in_memory_tasks(self, n_trees: int) -> int:
        """Return a multiple of the number of tasks that run at once, so that no thread is idle in the last round."""
        resources = self.runner.resources
        n_concurrent_tasks = resources.n_total_threads
        if self.plan.task_gpu_bytes:  # a process has one GPU
            n_concurrent_tasks = max(resources.n_workers, 1)
        n_rounds = divide_rounding_up(n_trees, n_concurrent_tasks * self.plan.trees_per_task)
        return min(n_trees, n_concurrent_tasks * n_rounds)


def _keep_block_unchanged(context: TreeContext, full_block: Block) -> Block:
    return full_block


def _prepare_full_block(context: TreeContext, full_block: Block) -> Block:
    return context.prepare_block(0, full_block.make_writable())


def _build_full_kernel_rows(context: TreeContext, full_block: Block) -> KernelRows:
    return context.build_kernel_rows(_prepare_full_block(context, full_block))


def _grow_trees_on_gpu(
    full_block: Block, context: TreeContext, tree_seeds: list[TreeSeeds], budget_bytes: int
) -> list[Tree]:
    from daskforest.learners.forest.cuda.grower import grow_trees_on_gpu  # needs CUDA, which only the worker may have

    return grow_trees_on_gpu(full_block, context, tree_seeds, budget_bytes)


def _grow_rotated_trees(full_block: Block, context: TreeContext, groups: list[_TransformGroup]) -> list[Tree]:
    grower = SubtreeGrower(context, full_block.n_rows, None)
    trees = []
    for bin_transform, tree_seeds in groups:
        rows = _build_full_kernel_rows(context.with_bin_transform(bin_transform), full_block)
        trees += grow_trees(rows, context, tree_seeds, grower)
        del rows  # the plan allows one rotated copy of the table for each thread
    return trees
