"""Timing, tuning and testing kernels on the GPU at hand."""
