"""Rewrites a graph so that its products with weights are taken in fewer bits."""

from snell.quantisation.transform import quantise_products, require_known

__all__ = ["quantise_products", "require_known"]
