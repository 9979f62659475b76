"""Gradient boosting kernels: losses, row partitioning, gradient histograms, split search and tree growth."""
