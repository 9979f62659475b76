"""Execution of task graphs on local threads or on a Dask cluster. No other package imports Dask.

`tasks` describes function calls, `runner` executes them, and `resources` holds the thread count and the memory budget.
"""
