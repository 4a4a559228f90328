"""Masks that are data: finding them, and the kernels that say which of their blocks are live."""
