"""Optimisers and schedules, as nodes of the graph that they train."""

from snell.optim.optimisers import SGD, AdamW, Optimiser, clip_grad_norm
from snell.optim.schedules import cosine, linear, step_decay

__all__ = ["SGD", "AdamW", "Optimiser", "clip_grad_norm", "cosine", "linear", "step_decay"]
