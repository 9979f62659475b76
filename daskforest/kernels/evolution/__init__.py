"""Kernels that evolve a population of small classification trees. `genome` defines how a tree is stored.

A generation has three stages: `breeding` creates offspring and marks their changed nodes as stale, `routing` counts
the classes in the stale leaves, and `fitness` labels, prunes and scores the trees.
"""
