"""A plan: the sizes and locations that a planner chose for one training run. It never affects the model.

Every learner returns a `Plan`. Tree learners return a `TreePlan`, and those that keep their rows in shards (see
`engine.shard_pool`) return a `ShardedTreePlan`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from daskforest.runtime.resources import Resources

StorageLocation = Literal["memory", "store", "workers"]


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """The part of a plan that the orchestrator acts on. Each learner adds its own fields."""

    in_memory: bool  # whether training holds all rows in memory
    # Where the binned table goes: this process, a scratch Zarr store or the workers' memory. With None, the table is
    # not binned in advance, and the trainer reads the source itself.
    storage_location: StorageLocation | None
    block_rows: int = 0  # rows per block of the binned table
    n_partitions: int = 0  # row ranges into which the table is divided if the workers hold it
    keeps_raw: bool = False  # whether raw numeric values are stored beside the bin indices
    table_bytes: int = 0  # of the table, resident in each process
    model_budget_bytes: int = 0  # for finished trees; beyond it they go to a scratch store
    memory_bytes: int  # the estimated peak that training adds to each process
    scratch_bytes: int = 0  # on disk

    @abstractmethod
    def describe_strategy(self) -> str:
        """Return one line that says how training will run."""

    def summarize(self, resources: Resources, include_unused: bool) -> dict[str, Any]:
        """Return the fields of `daskforest plan`. With `include_unused`, the keys do not depend on the strategy."""
        fields: dict[str, Any] = {"in_memory": self.in_memory} if include_unused else {}
        return fields | {
            "limit_bytes": resources.reserved_bytes + resources.budget_bytes,
            "memory_bytes": resources.reserved_bytes + self.memory_bytes,
            "scratch_bytes": self.scratch_bytes,
        }


@dataclass(frozen=True, kw_only=True)
class TreePlan(Plan):
    """The plan of a `TreeLearner`. `daskforest plan` prints the first fields for every tree learner."""

    # The rows that one thread processes at once. In a forest, a node with at most this many rows is finished locally.
    local_rows: int
    slots_per_pass: int  # histograms that one pass over the rows builds
    trees_per_batch: int  # trees that share passes over the rows
    tree_bytes: int  # the estimated size of one tree
    model_bytes: int  # the estimated size of all trees

    # Only the forest planner sets the remaining fields.
    trees_per_routing_pass: int = 0  # out of core: trees whose rows are shuffled into buckets together
    trees_per_task: int = 0  # in memory: whole trees that one task grows
    segment_bytes: int = 0  # out of core: the size at which a task writes its shuffled rows as a segment
    task_gpu_bytes: int = 0  # the GPU memory budget of one task; 0 on the CPU

    def describe_strategy(self) -> str:
        if self.in_memory:
            return "in memory: each tree is grown locally from its root"
        return f"out of core: level passes, then local subtrees for nodes of up to {self.local_rows:,} rows"

    def summarize(self, resources: Resources, include_unused: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {"trees_per_wave": self.trees_per_batch}
        if include_unused:
            fields["local_rows"] = self.local_rows
        if include_unused or not self.in_memory:
            fields |= {"block_rows": self.block_rows, "histograms_per_pass": self.slots_per_pass}
        fields |= super().summarize(resources, include_unused)
        fields["model_bytes"] = self.model_bytes
        if resources.gpu_bytes:
            fields["gpu_limit_bytes"] = resources.gpu_bytes
            fields["trees_at_once"] = self.trees_per_task or self.trees_per_routing_pass
        return fields


class ShardPlan(NamedTuple):
    """Where the shards are kept, and how many threads process them."""

    is_distributed: bool  # whether the workers keep the shards; otherwise the coordinator does
    n_threads: int  # of the coordinator; more would cost more in synchronization than they save
    max_resident_rows: int  # in the memory of one process; further shards are spilled
    row_bytes: int  # of one row of a resident shard
    n_class_threads: int = 1  # threads that each grow the tree of one class, if the table is a single shard


@dataclass(frozen=True, kw_only=True)
class ShardedTreePlan(TreePlan):
    """The plan of a learner that passes over the same rows many times, in shards of at most `local_rows` rows."""

    in_memory_description: ClassVar[str]  # a clause that `describe_strategy` completes with a location

    shard_plan: ShardPlan

    def describe_strategy(self) -> str:
        if self.in_memory:
            location = "on the workers" if self.shard_plan.is_distributed else "in this process"
            return f"in memory: {self.in_memory_description} {location}"
        n_rows = self.shard_plan.max_resident_rows
        return f"out of core: a process keeps up to {n_rows:,} rows, and reads others again in each pass"
