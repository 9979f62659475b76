"""Prepare table rows for evolution: draw a weighted sample, and transpose rows to column-major order.

The genetic operators (mutation and crossover) fit their new splits to that sample.
"""

from daskforest.core.dtypes import Array
from daskforest.core.jit import kernel, unsigned
from daskforest.kernels.common.hashing import draw_uniform_bits
from daskforest.kernels.evolution.routing import ROWS_PER_WORD


@kernel
def draw_sampling_priorities(key: int, first_row: int, weights: Array, out: Array) -> None:
    """Write a random priority for each row of a block that starts at table row `first_row`.

    The rows with the lowest priorities are a sample in proportion to `weights`. A weight of 0 gives infinity.
    """
    for row in range(len(out)):
        uniform = ((draw_uniform_bits(key, first_row + row) >> 10) + 1) / 2.0**53  # 53 of 63 bits, in (0, 1]
        out[row] = uniform / weights[row]


@kernel
def gather_columns(table: Array, rows: Array, columns: Array, out: Array) -> None:
    """Write `table[rows][:, columns].T` to `out`. `len(rows)` must be a multiple of ROWS_PER_WORD."""
    for start in range(0, len(rows), ROWS_PER_WORD):
        batch_rows = rows[start : start + ROWS_PER_WORD]
        for column in range(len(columns)):
            source = table[:, columns[column]]
            target = out[column, start:]
            for index in range(ROWS_PER_WORD):
                target[index] = source[unsigned(batch_rows[index])]
