"""Sizes: the dims of a translation, and the arithmetic on shapes that a file spells out."""
