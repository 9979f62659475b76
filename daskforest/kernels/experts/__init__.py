"""Kernels of the local experts learner, which divides a table into regions and fits a small model to each.

Every kernel computes each row independently, so no result depends on how the rows are batched.
"""
