"""Kernels for NVIDIA GPUs.

These kernels only distribute rows and nodes over GPU threads. Sampling, scoring, tie breaking and routing are the CPU
kernels' functions compiled for CUDA, so both devices produce the same trees.

Every module except `buffers` requires the `cuda` extra, so code outside the CUDA packages imports them lazily.
"""
