"""Kernels in index notation: their terms and buffers, how a region becomes them, and masks."""
