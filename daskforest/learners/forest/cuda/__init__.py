"""The host code that trains forests on a GPU, by launching the kernels of `daskforest.kernels.cuda`.

Every module except `planner` requires the `cuda` extra, so tasks import them lazily.
"""
