"""Metrics, computed batch by batch in memory that does not grow with the number of rows.

`registry` defines each metric once: its name, task, direction and formula. The other modules sum what the formulas
need, and differ only in their arithmetic:

- `scores`: all metrics of a task in floating point, for `evaluate`, out-of-bag scores and reports.
- `folds`: one metric in exact integers for each fold of the rows, for the parameter search.
- `row_values`: one metric as values that can be subtracted row by row, for permutation importance.

Throughout, `targets` is either int[n_rows] of class indices, where -1 is a label that the model does not know, or
float64[n_rows, n_targets]. `outputs` is float64[n_rows, n_outputs] of class probabilities or predicted targets.
"""
