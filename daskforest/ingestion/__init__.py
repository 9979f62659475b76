"""Turn a source of raw rows into a binned table, in two parallel passes.

1. Profiling (`profiling.py`) determines the schema: the bin edges, the categories and the classes. One task profiles
   each row range, and the profiles are merged by rules that do not depend on how the rows were partitioned.
2. Binning (`binning.py`) replaces each value with its bin index, and writes the rows to memory or to a store.

A numeric column with at most `max_bins` distinct values gets one bin per value. Any other takes its edges from the
extremes of all rows (`extremes.py`) and from a sample, whose rows are selected by a hash and depend only on the shape
of the table. Rows with zero weight do not affect the bins.
"""
