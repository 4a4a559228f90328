"""Differentiation in both modes, written with nothing but snell's public API.

A derivative is more nodes of the same graph, so it is compiled with it and has derivatives too.
"""

from snell.autograd.forward import jvp
from snell.autograd.jacobians import jacobian
from snell.autograd.sweep import grad, vjp

__all__ = ["grad", "jacobian", "jvp", "vjp"]
