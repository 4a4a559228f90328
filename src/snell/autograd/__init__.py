"""Reverse-mode differentiation, written with nothing but snell's public API.

A gradient is more nodes of the same graph, so it is compiled with it and can be differentiated too.
"""

from snell.autograd.sweep import grad, vjp

__all__ = ["grad", "vjp"]
