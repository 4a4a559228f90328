"""Traces of transformers' models, and the graphs that are built from them. No PyTorch is needed."""
