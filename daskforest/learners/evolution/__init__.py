"""Evolve one small tree. The coordinator ranks each generation, and threads or workers breed and evaluate the next.

`trainer` samples the table for the genetic operators (`operator_context`), runs the generations (`execution`), and
converts the fittest tree to a model (`finalization`). `kernels.evolution.genome` defines packed trees and stale nodes.
"""
