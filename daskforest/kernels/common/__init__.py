"""Kernels and helpers that several learners share."""
